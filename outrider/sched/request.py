"""One request's state. The scheduler owns it, and `commit` is the only way that its reply grows."""

from typing import TYPE_CHECKING

from outrider.errors import Failure
from outrider.grammar.state import SLOW_TOKEN_SECONDS, GrammarState
from outrider.kv_cache.prefix_cache import BlockTable
from outrider.outputs import FinishReason
from outrider.protocol.messages import Progress, RequestSpec, TokenLogprob, VerifyResult
from outrider.text.detokenizer import IncrementalDetokenizer
from outrider.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from outrider.grammar.loader import Grammar


class Request:
    def __init__(
        self, key: int, client: str, spec: RequestSpec, vocabulary: Vocabulary, eos_ids: tuple[int, ...]
    ) -> None:
        self.key = key  # rises with arrival
        self.client = client
        self.spec = spec
        self.tokens = list(spec.prompt)
        self.text = IncrementalDetokenizer(spec.stop, spec.include_stop, spec.reasoning)
        self.grammar: Grammar | None = None
        self.grammar_state: GrammarState | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.failure: Failure | None = None
        self.prompt_logprobs: list[list[TokenLogprob]] = []
        self.num_cached_tokens: int | None = None  # of its prompt, when it first started
        self.num_crashes = 0  # scorers that were lost while they scored it, since its last token
        # Where it stands on its scorer.
        self.num_computed = 0
        self.block_table = BlockTable(self.tokens, spec.cache_salt)
        self.blocks = self.block_table.blocks
        self.in_flight = False
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids

    def __lt__(self, other: "Request") -> bool:
        return (self.spec.priority, self.key) < (other.spec.priority, other.key)

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.spec.prompt)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def max_draft_depth(self) -> int:
        """Zero before the first token, so that drafting never delays it. No draft goes past `max_tokens`."""
        is_decoding = self.num_output_tokens > 0 and self.num_uncomputed == 1
        has_slow_grammar = self.grammar_state and not self.grammar_state.is_worth_drafting
        return self.spec.max_tokens - self.num_output_tokens - 1 if is_decoding and not has_slow_grammar else 0

    @property
    def prompt_logprobs_from(self) -> int | None:
        is_wanted = self.spec.sampling.prompt_logprobs is not None and self.num_output_tokens == 0
        return len(self.prompt_logprobs) + 1 if is_wanted else None

    @property
    def max_cached_tokens(self) -> int:
        """The tokens after these must be computed, for their logits."""
        return (self.prompt_logprobs_from or len(self.tokens)) - 1

    def constrain(self, grammar: "Grammar") -> None:
        self.grammar, self.grammar_state = grammar, grammar.start()

    def commit(self, result: VerifyResult, num_drafted: int) -> Progress:
        """Takes the verified tokens one at a time, as plain decoding would, until the reply ends."""
        self.prompt_logprobs += result.prompt_logprobs
        num_before = len(self.tokens)
        for token in result.tokens:
            self._commit_token(token)
            if self.finish_reason:
                self.text.flush()
                break
        tokens = self.tokens[num_before:]
        prompt_logprobs: list[list[TokenLogprob]] = []
        if tokens:
            self.num_crashes = 0
            prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        return Progress(
            self.spec.id,
            tokens=tokens,
            text=self.text.take(),
            num_drafted=num_drafted,
            logprobs=result.logprobs[: len(tokens)],
            prompt_logprobs=prompt_logprobs,
            num_cached_tokens=self.num_cached_tokens or 0,
        )

    def resume(self) -> None:
        """Commits the tokens that the client already holds, and drops their text, which it holds too."""
        self.commit(VerifyResult(self.key, tokens=self.spec.reply), num_drafted=0)

    def fail(self, failure: Failure) -> None:
        self.finish_reason, self.failure = "error", failure
        self.text.flush()

    def _commit_token(self, token: int) -> None:
        spec = self.spec
        if self.grammar_state:
            self.grammar_state.advance(token)
        self.tokens.append(token)
        is_eos = token in self._eos_ids
        ends = token in spec.sampling.stop_token_ids
        is_last = self.num_output_tokens == spec.max_tokens
        # A grammar admits no control token but EOS and those that it spells out, which belong to its text.
        skipped = is_eos if self.grammar else spec.skip_special_tokens and token in self._vocabulary.special_ids
        piece = b"" if skipped or (ends and not spec.include_stop) else self._vocabulary.pieces[token]
        stop = self.text.add(piece, self.num_output_tokens > spec.sampling.min_tokens, is_last=ends or is_last)
        if stop is not None:
            self.finish_reason, self.stop_reason = "stop", stop
        elif ends and self.grammar and self.text.is_mid_character:
            self.fail(Failure("invalid_reply", "the reply ended in the middle of a character"))
        elif ends:
            self.finish_reason, self.stop_reason = "stop", None if is_eos else token
        elif is_last:
            self.finish_reason = "length"
        elif self.grammar_state and self.grammar_state.is_too_slow:
            limit = f"{1000 * SLOW_TOKEN_SECONDS:g} ms"
            self.fail(
                Failure("invalid_reply", f"the constraint is too ambiguous: matching it takes over {limit} a token")
            )

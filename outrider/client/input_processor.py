"""Checks a request against the model and turns it into what the scheduler takes."""

import hashlib
import operator
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import msgspec
from tokenizers import Tokenizer

from outrider.chat import Chat, ChatRenderer, reasoning_in
from outrider.client.connection import ServiceInfo
from outrider.client.prepared_request import PreparedRequest
from outrider.errors import InvalidRequestError, PromptTooLongError
from outrider.grammar.spec import make_spec
from outrider.protocol import messages as m
from outrider.sampling_params import ALL_LOGPROBS, SamplingParams
from outrider.text.vocabulary import Vocabulary
from outrider.validation import check_encodable

Prompt = str | Mapping[str, Any] | Chat

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
_MAX_SALT_LENGTH = 1024
_MAX_REQUEST_BYTES = 32 << 20
_MAX_ALL_LOGPROBS = 1 << 22  # in one request
_SUSPECT_CHARACTERS_PER_TOKEN = 8
_REASONING_TAIL = 64  # tokens


class InputProcessor:
    def __init__(self, info: ServiceInfo) -> None:
        self._info = info
        self._model_info = info.model_info
        self.renderer = ChatRenderer(info.model_info)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self._model_info.tokenizer_json)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_tokenizer(self.tokenizer, self._model_info.vocab_size)

    @cached_property
    def _max_prompt_length(self) -> int:
        """In characters. A longer text cannot fit, so it is refused without the cost of tokenizing it."""
        return self._model_info.max_model_len * max(map(len, self.tokenizer.get_vocab()))

    def default_params(self, **fields: Any) -> SamplingParams:
        return SamplingParams.model_validate(self._model_info.default_sampling | fields)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self._max_prompt_length:
            raise self._too_long(f"{len(text)} characters")
        check_encodable("the prompt", [text])
        # The batch form releases the GIL.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def tokenize_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes growing prefixes of a very long text, so that it is refused without being tokenized whole."""
        length = _SUSPECT_CHARACTERS_PER_TOKEN * self._model_info.max_model_len
        while length < len(text) <= self._max_prompt_length:
            # Cutting the text changes only the tokens near the cut, and the factor of 2 allows for those.
            if len(self.tokenize(text[:length])) > 2 * self._model_info.max_model_len:
                raise self._too_long(f"{len(text)} characters")
            length *= 2
        return self.tokenize(text, add_special_tokens)

    def prepare(self, prompt: Prompt, params: SamplingParams | None, priority: int = 0) -> PreparedRequest:
        params = self.default_params() if params is None else params
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}")
        if isinstance(prompt, Chat):
            chat = self.renderer.render(prompt, params)
            text: str | None = chat.text
            tokens = self.renderer.without_forged_tokens(prompt, self.tokenize_prompt(chat.text, False))
            params, salt = chat.params, prompt.cache_salt
        else:
            chat, (text, tokens, salt) = None, self._read_raw(prompt)
        self._check(tokens, params, salt, priority)
        grammar = None
        if params.structured_outputs:
            tail = "".join(map(self.vocabulary.text_of, tokens[-_REASONING_TAIL:]))
            grammar = make_spec(params.structured_outputs, chat.syntax.reasoning if chat else reasoning_in(tail), salt)
        room = self._model_info.max_model_len - len(tokens)
        max_tokens = min(params.max_tokens or room, room)
        self._check_logprobs(params, len(tokens), max_tokens)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        specs = [
            m.RequestSpec(
                id=index,
                prompt=tokens,
                max_tokens=max_tokens,
                sampling=self._sampling(params, seed, index),
                stop=list(params.stop),
                reasoning=chat.syntax.reasoning if chat else "none",
                include_stop=params.include_stop_str_in_output,
                skip_special_tokens=params.skip_special_tokens,
                grammar=grammar,
                cache_salt=salt,
                priority=priority,
            )
            for index in range(params.n)
        ]
        return PreparedRequest(
            prompt=text,
            specs=specs,
            spec_bytes=_wire_bytes(specs),
            chat=chat,
            text_of=lambda token: self.vocabulary.text_of(token),  # the vocabulary is built on first use
            max_draft_size=self._info.max_draft_size,
            answer_class=params.structured_outputs.answer_class if params.structured_outputs else None,
        )

    def _read_raw(self, prompt: object) -> tuple[str | None, list[int], Any]:
        match prompt:
            case str():
                return prompt, self.tokenize_prompt(prompt), None
            case Mapping() if unknown := prompt.keys() - _PROMPT_KEYS:
                raise InvalidRequestError(f"a prompt has the unknown key {unknown.pop()!r}")
            case {"prompt_token_ids": tokens}:
                try:
                    return prompt.get("prompt"), list(map(operator.index, tokens)), prompt.get("cache_salt")  # type: ignore[attr-defined]
                except TypeError:
                    raise InvalidRequestError("prompt_token_ids must be a list of integers") from None
            case {"prompt": str(text)}:
                return text, self.tokenize_prompt(text), prompt.get("cache_salt")  # type: ignore[attr-defined]
        raise InvalidRequestError('a prompt must be text, {"prompt": text}, {"prompt_token_ids": [...]} or a Chat')

    def _check(self, tokens: list[int], params: SamplingParams, salt: object, priority: object) -> None:
        if not tokens:
            raise InvalidRequestError("the prompt is empty")
        if len(tokens) >= self._model_info.max_model_len:
            raise self._too_long(f"{len(tokens)} tokens")
        self.check_token_ids("the prompt", tokens)
        self.check_token_ids("logit_bias", params.logit_bias or ())
        self.check_token_ids("stop_token_ids", params.stop_token_ids)
        if salt is not None and not (isinstance(salt, str) and len(salt) <= _MAX_SALT_LENGTH):
            raise InvalidRequestError(f"cache_salt must be text of at most {_MAX_SALT_LENGTH} characters")
        if not (type(priority) is int and abs(priority) < 2**63):
            raise InvalidRequestError("priority must be a 64-bit integer")
        check_encodable("a stop string or cache_salt", [*params.stop, salt or ""])

    def check_token_ids(self, name: str, tokens: Iterable[int]) -> None:
        vocab_size = self._model_info.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise InvalidRequestError(f"{name} has the token id {token}, outside 0 to {vocab_size - 1}")

    def _check_logprobs(self, params: SamplingParams, num_prompt_tokens: int, max_tokens: int) -> None:
        num_tokens = params.n * max_tokens if params.logprobs == ALL_LOGPROBS else 0
        num_tokens += num_prompt_tokens - 1 if params.prompt_logprobs == ALL_LOGPROBS else 0
        if num_tokens > (limit := _MAX_ALL_LOGPROBS // self._model_info.vocab_size):
            raise InvalidRequestError(
                f"logprobs of -1 cover the whole vocabulary, so a request can have them for at most {limit} tokens, "
                f"not {num_tokens}: lower max_tokens, or shorten the prompt"
            )

    def _too_long(self, size: str) -> InvalidRequestError:
        """LangChain and LiteLLM recognize this error by its wording."""
        return PromptTooLongError(
            f"the prompt has {size}, and this model's maximum context length is {self._model_info.max_model_len} "
            "tokens, so the prompt is too long to leave room for a reply"
        )

    def _num_logprobs(self, asked: int | None) -> int | None:
        return self._model_info.vocab_size if asked == ALL_LOGPROBS else asked

    def _sampling(self, params: SamplingParams, seed: int, index: int) -> m.SamplingSpec:
        eos_ids = () if params.ignore_eos and not params.structured_outputs else self._model_info.eos_token_ids
        return m.SamplingSpec(
            temperature=params.temperature,
            noise_key=int.from_bytes(hashlib.blake2b(f"{seed:x}/{index}".encode(), digest_size=8).digest()),
            by_ratio=self._info.accepts_by_ratio and params.seed is None and params.temperature > 0,
            top_k=min(params.top_k, self._model_info.vocab_size),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=params.logit_bias or {},
            min_tokens=params.min_tokens,
            stop_token_ids=frozenset((*eos_ids, *params.stop_token_ids)),
            logprobs=self._num_logprobs(params.logprobs),
            prompt_logprobs=self._num_logprobs(params.prompt_logprobs) if index == 0 else None,
        )


def _wire_bytes(specs: list[m.RequestSpec]) -> int:
    """The size of one sample's spec. It checks types again, since lists in `SamplingParams` can be changed."""
    try:
        data = m.encode(specs[0])
        msgspec.msgpack.decode(data, type=m.RequestSpec)
    except (TypeError, OverflowError, msgspec.ValidationError) as error:
        raise InvalidRequestError(f"a sampling parameter has the wrong type: {error}") from None
    if len(data) * len(specs) > _MAX_REQUEST_BYTES:
        raise InvalidRequestError(
            f"n is {len(specs)}, and that many copies of this request pass the limit of {_MAX_REQUEST_BYTES >> 20} MiB"
        )
    return len(data)

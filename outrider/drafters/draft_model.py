"""A smaller model with the target's tokenizer."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from outrider.drafters.base import MAX_PREFILL_PER_STEP, Drafter, DraftRequestState, DraftToken, Path
from outrider.drafters.from_logits import propose_from_logits
from outrider.drafters.kv_cache import Slots
from outrider.drafters.methods import DrafterSpec, LoadModel
from outrider.errors import ConfigError
from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.prefix_cache import BlockTable
from outrider.kv_cache.state_cache import create_prefix_cache
from outrider.models.batch import SequenceInput
from outrider.pass_costs import PassCosts
from outrider.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from outrider.models.base import Runner

# Of a long prompt it reads the start and the end: as much as takes the time of this many passes.
_READING_PASSES, _MIN_READ, _KEPT_START, _CUT_STRIDE = 100, 768, 128, 256


class DraftModel(Drafter):
    name = "draft_model"

    def __init__(self, runner: "Runner") -> None:
        self.costs = PassCosts(runner.measure_passes(), runner.max_num_tokens)
        token_seconds = self.costs.token_seconds(runner.max_num_tokens - 1, 1)[0]
        self._max_read = max(_MIN_READ, int(_READING_PASSES * self.costs.seconds(1) / max(token_seconds, 1e-9)))
        self._runner = runner
        self._pool = BlockPool(runner.num_blocks, runner.capabilities.block_size, runner.max_idle_blocks)
        self._prefixes = create_prefix_cache(self._pool, runner.num_states, runner.max_idle_states)
        self._cached: dict[int, Slots] = {}

    def pair_with(self, vocabulary: Vocabulary) -> None:
        """Padding and control tokens may differ. Ordinary tokens must mean the same."""
        own = Vocabulary.from_model_info(self._runner.model_info)
        special_ids = own.special_ids | vocabulary.special_ids
        for token, (ours, theirs) in enumerate(zip(own.pieces, vocabulary.pieces, strict=False)):
            if ours and theirs and ours != theirs and token not in special_ids:
                raise ConfigError(
                    f"the draft model has another vocabulary than the target: token {token} is "
                    f"{own.text_of(token)!r} for one and {vocabulary.text_of(token)!r} for the other"
                )
        self._target_vocab_size = len(vocabulary.pieces)

    def num_uncomputed(self, request: DraftRequestState) -> int | None:
        cached = self._cached_for(request)
        if len(cached.tokens) > self._runner.model_info.max_model_len:
            return None
        if not cached.blocks:
            return len(cached.tokens) - self._prefixes.num_cached(cached.block_table, len(cached.tokens) - 1)
        return len(cached.tokens) - cached.num_committed - len(self._accepted_slots(cached))

    def forget(self, request: DraftRequestState) -> None:
        if cached := self._cached.pop(request.key, None):
            self._prefixes.release(cached.block_table)

    def close(self) -> None:
        self._runner.close()

    def propose(self, places: Sequence[tuple[DraftRequestState, Path]]) -> list[list[DraftToken]]:
        guesses: dict[tuple[int, Path], list[DraftToken]] = {}
        paths_of_stream: dict[DraftRequestState, list[Path]] = {}
        for request, path in places:
            paths_of_stream.setdefault(request, []).append(path)
        batch: list[tuple[DraftRequestState, list[Path], SequenceInput]] = []
        num_rows = 0
        for request, paths in paths_of_stream.items():
            if self._shares_unread_prefix(request, [other for other, _, _ in batch]):
                guesses |= self._run(batch)
                batch, num_rows = [], 0
            cached = self._cached_for(request)
            for answered, seq in self._seqs(cached, paths):
                verified = min(seq.num_slots, len(cached.tokens) - 1)
                seq.state = self._prefixes.plan_state_update(cached.block_table, verified)
                if num_rows + len(seq.tokens) > self._runner.max_num_tokens:
                    guesses |= self._run(batch)
                    batch, num_rows = [], 0
                batch.append((request, answered, seq))
                num_rows += len(seq.tokens)
        guesses |= self._run(batch)
        return [guesses.get((request.key, path), []) for request, path in places]

    def _cached_for(self, request: DraftRequestState) -> Slots:
        if request.key not in self._cached:
            # In strides, so that prompts which begin alike mostly have the same cut, and share their blocks.
            num_skipped = max(0, len(request.tokens) - self._max_read) // _CUT_STRIDE * _CUT_STRIDE
            self._cached[request.key] = Slots(BlockTable(request.tokens[:_KEPT_START], request.cache_salt), num_skipped)
        return self._cached[request.key].following(request.tokens)

    def _shares_unread_prefix(self, request: DraftRequestState, others: list[DraftRequestState]) -> bool:
        block_table = self._cached_for(request).block_table
        return not block_table.blocks and any(
            self._prefixes.will_hit(block_table, len(block_table.tokens) - 1, self._cached[other.key].block_table)
            for other in others
        )

    def _seqs(self, cached: Slots, paths: list[Path]) -> list[tuple[list[Path], SequenceInput]]:
        """The rows that answer as many of `paths` as fit, in spans no longer than a pass."""
        tokens: list[int] = []
        answered: list[Path] = []
        if paths[0] == ():
            if not cached.blocks:
                if len(cached.tokens) > self._prefixes.room(cached.block_table, len(cached.tokens) - 1):
                    return []
                cached.num_committed = self._prefixes.start(cached.block_table, len(cached.tokens) - 1)
            self._keep_accepted(cached)
            if len(cached.tokens) > self._pool.room(cached.blocks):
                return []
            tokens = cached.tokens[cached.num_committed : cached.num_committed + MAX_PREFILL_PER_STEP]
            cached.num_committed += len(tokens)
            if cached.num_committed == len(cached.tokens):
                answered, cached.slot_of_path[()] = [()], cached.num_committed - 1
        max_slots = min(self._pool.room(cached.blocks), cached.num_committed + self._runner.max_num_tokens // 2)
        for path in filter(None, paths):
            follows_last = cached.slot_of_path.get(path[:-1]) == cached.num_slots - 1
            can_attach = self._runner.capabilities.trees or follows_last
            if can_attach and cached.add_guess(path, max_slots, self._runner.model_info.max_model_len):
                tokens.append(path[-1])
                answered.append(path)
        self._pool.resize(cached.blocks, cached.num_slots)
        tokens = [token if token < self._runner.model_info.vocab_size else 0 for token in tokens]
        seqs = cached.seqs(tokens, len(answered), self._runner.max_num_tokens)
        return [(answered if seq.logits_indices else [], seq) for seq in seqs]

    def _accepted_slots(self, cached: Slots) -> list[int]:
        """Those of last step's guesses that were committed, but for the last token, whose logits are needed."""
        new_tokens = cached.tokens[cached.num_committed : min(len(cached.tokens) - 1, cached.num_slots)]
        slots = (cached.slot_of_path.get(tuple(new_tokens[:end])) for end in range(1, len(new_tokens) + 1))
        return list(itertools.takewhile(lambda slot: slot is not None, slots))  # type: ignore[arg-type]

    def _keep_accepted(self, cached: Slots) -> None:
        slots = self._accepted_slots(cached)
        self._runner.move(self._pool.compaction(cached.blocks, cached.num_committed, slots))
        cached.num_committed = min(cached.num_committed + len(slots), len(cached.tokens) - 1)
        cached.drop_guesses()

    def _run(
        self, batch: list[tuple[DraftRequestState, list[Path], SequenceInput]]
    ) -> dict[tuple[int, Path], list[DraftToken]]:
        if not batch:
            return {}
        logits = self._runner.forward([seq for _, _, seq in batch])
        for request, _, seq in batch:
            # The last committed token may be read again, so its block is not final.
            block_table = self._cached[request.key].block_table
            self._prefixes.publish(block_table, min(seq.num_slots, len(block_table.tokens) - 1))
        places = [(request, path) for request, paths, _ in batch for path in paths]
        guesses = propose_from_logits(places, logits, self._target_vocab_size)
        return {(request.key, path): found for (request, path), found in zip(places, guesses, strict=True)}


def create(spec: DrafterSpec, load_model: LoadModel) -> Drafter:
    assert spec.model
    return DraftModel(load_model(spec.model))

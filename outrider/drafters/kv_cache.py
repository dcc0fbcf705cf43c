"""The KV cache of a drafter with attention: a draft model, or an EAGLE head."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from outrider.drafters.base import Path
from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.prefix_cache import BlockTable
from outrider.kv_cache.state_cache import create_prefix_cache
from outrider.models.batch import SequenceInput

if TYPE_CHECKING:
    from outrider.models.base import Runner


@dataclass
class CachedSequence:
    """A request's slots: its committed tokens, then the draft tokens of its last step."""

    table: BlockTable
    num_skipped: int  # of the request's tokens, which have no slot
    num_committed: int = 0
    slot_of_path: dict[Path, int] = field(default_factory=dict)
    parent_slots: list[int] = field(default_factory=list)

    @property
    def num_slots(self) -> int:
        return self.num_committed + len(self.parent_slots)

    @property
    def last_position(self) -> int:
        """Its logits are needed, so it is computed in every step, and is never part of a shared prefix."""
        return len(self.table.tokens) - 1

    def catch_up(self, request_tokens: list[int]) -> "CachedSequence":
        self.table.tokens.extend(request_tokens[len(self.table.tokens) + self.num_skipped :])
        return self


class DraftKVCache:
    def __init__(self, runner: "Runner", max_draft_tokens: int, keeps_accepted: bool) -> None:
        """Without `keeps_accepted`, accepted draft tokens are computed again."""
        self.sequences: dict[int, CachedSequence] = {}  # by the request's key
        self._runner, self._max_draft_tokens, self._keeps_accepted = runner, max_draft_tokens, keeps_accepted
        self._pool = BlockPool(runner.num_blocks, runner.capabilities.block_size, runner.max_idle_blocks)
        self.prefixes = create_prefix_cache(self._pool, runner.num_states, runner.max_idle_states)

    def num_computed(self, cached: CachedSequence) -> int:
        if not cached.table.blocks:
            return self.prefixes.num_cached(cached.table, cached.last_position)
        return cached.num_committed + len(self._accepted_slots(cached))

    def add_committed(self, cached: CachedSequence, limit: int) -> list[int]:
        """Drops the last draft, and returns up to `limit` committed tokens to compute: none if there is no room."""
        table = cached.table
        if not table.blocks:
            if len(table.tokens) > self.prefixes.room(table, cached.last_position):
                return []
            cached.num_committed = self.prefixes.start(table, cached.last_position)
        accepted = self._accepted_slots(cached)
        self._runner.move(self._pool.compaction(table.blocks, cached.num_committed, accepted))
        cached.num_committed = min(cached.num_committed + len(accepted), cached.last_position)
        cached.slot_of_path, cached.parent_slots = {}, []
        if len(table.tokens) > self._pool.room(table.blocks):
            return []
        tokens = table.tokens[cached.num_committed : cached.num_committed + limit]
        cached.num_committed += len(tokens)
        if cached.num_committed == len(table.tokens):
            cached.slot_of_path[()] = cached.last_position
        return tokens

    def add_draft_tokens(self, cached: CachedSequence, paths: Iterable[Path]) -> list[Path]:
        """Gives each path's last token a slot, if it fits and its parent has one. Returns the paths that got one."""
        max_slots = min(self._pool.room(cached.table.blocks), cached.num_committed + self._max_draft_tokens)
        max_depth, added = self._runner.max_model_len - cached.num_committed, []
        for path in paths:
            parent = cached.slot_of_path.get(path[:-1])
            if parent is None or cached.num_slots >= max_slots or len(path) > max_depth:
                continue
            if self._runner.capabilities.trees or parent == cached.num_slots - 1:
                cached.slot_of_path[path] = cached.num_slots
                cached.parent_slots.append(parent)
                added.append(path)
        return added

    def allocate(self, cached: CachedSequence, tokens: list[int], num_logits: int) -> list[SequenceInput]:
        """Takes blocks for the tokens just added. They are cut from the end, so the last part has all the logits."""
        blocks, first_slot = cached.table.blocks, cached.num_slots - len(tokens)
        self._pool.resize(blocks, cached.num_slots)
        cuts = sorted({0, *range(len(tokens), 0, -self._runner.max_num_tokens)})
        seqs = [SequenceInput(tokens[a:b], first_slot + a, blocks, ()) for a, b in itertools.pairwise(cuts)]
        for last in seqs[-1:]:
            last.logits_indices, last.tree = range(len(last.tokens) - num_logits, len(last.tokens)), cached.parent_slots
        return seqs

    def publish(self, key: int, computed: SequenceInput) -> None:
        cached = self.sequences[key]
        self.prefixes.publish(cached.table, min(computed.num_slots, cached.last_position))

    def free(self, key: int) -> None:
        if cached := self.sequences.pop(key, None):
            self.prefixes.release(cached.table)

    def _accepted_slots(self, cached: CachedSequence) -> list[int]:
        """Of the last step's draft tokens that were committed."""
        if not self._keeps_accepted:
            return []
        tokens = cached.table.tokens[cached.num_committed : min(cached.last_position, cached.num_slots)]
        paths = (tuple(tokens[:end]) for end in range(1, len(tokens) + 1))
        return [cached.slot_of_path[path] for path in itertools.takewhile(cached.slot_of_path.__contains__, paths)]

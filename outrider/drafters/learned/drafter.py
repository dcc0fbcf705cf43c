"""Drafts with any head. A guess needs its parent's state, so each depth of the trees takes one pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.drafters.base import MAX_PREFILL_PER_STEP, Drafter, DraftRequestState, DraftToken, Path
from outrider.drafters.from_logits import propose_from_logits
from outrider.drafters.kv_cache import Slots
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.loading import read_head
from outrider.drafters.learned.target import Target
from outrider.drafters.methods import DrafterSpec, LoadHead
from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.prefix_cache import BlockTable, PrefixCache
from outrider.models.batch import SequenceInput
from outrider.models.draft_head import HeadRunner
from outrider.models.hidden_states import STORED
from outrider.pass_costs import PassCosts
from outrider.protocol.messages import HiddenStateNeed


class _Rows(NamedTuple):
    request: DraftRequestState
    seq: SequenceInput
    inputs: Tensor
    answered: list[Path]  # by its wanted rows


class HeadDrafter(Drafter):
    """For a head that reads only the last position. Row p pairs the features at p with the token after p."""

    hidden_state_need: HiddenStateNeed = "last"

    def __init__(self, name: str, runner: HeadRunner) -> None:
        self.name = name
        self.costs = PassCosts(runner.measure_passes(), runner.max_num_tokens)
        self._runner = runner
        self._states: dict[int, dict[Path, Tensor]] = {}

    def first_uncomputed(self, request: DraftRequestState) -> int:
        return len(request.tokens) - 2

    def num_uncomputed(self, request: DraftRequestState) -> int | None:
        first, rows = self.first_uncomputed(request), request.hidden_states
        return len(request.tokens) - 1 - first if rows.start <= first < rows.end else None

    def forget(self, request: DraftRequestState) -> None:
        self._states.pop(request.key, None)

    def propose(self, places: Sequence[tuple[DraftRequestState, Path]]) -> list[list[DraftToken]]:
        waves: dict[int, dict[DraftRequestState, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for request, path in places:
            waves[len(path)][request].append(path)
        guesses: dict[tuple[DraftRequestState, Path], list[DraftToken]] = {}
        for depth in sorted(depth for depth in waves if depth < self._runner.head.max_depth):
            batch: list[_Rows] = []
            num_rows = 0
            for request, paths in waves[depth].items():
                for rows in self._branches(request, paths) if depth else self._root(request):
                    if (num_rows := num_rows + len(rows.inputs)) > self._runner.max_num_tokens:
                        guesses |= self._run(batch, depth)
                        batch, num_rows = [], len(rows.inputs)
                    batch.append(rows)
            guesses |= self._run(batch, depth)
        return [guesses.get(place, []) for place in places]

    def _root(self, request: DraftRequestState) -> Iterator[_Rows]:
        self._states[request.key] = {}
        if self.num_uncomputed(request) is None:  # another request has just taken the room of its cached prefix
            return
        first = self.first_uncomputed(request)
        for seq in self._root_spans(request):
            end = first + len(seq.tokens)
            features = torch.frombuffer(request.hidden_states.read(first, end), dtype=STORED).view(end - first, -1)
            yield _Rows(request, seq, features, [()] if seq.logits_indices else [])
            first = end

    def _branches(self, request: DraftRequestState, paths: list[Path]) -> Iterator[_Rows]:
        states = self._states.get(request.key, {})
        if paths := [path for path in paths if path[:-1] in states and self._has_room(request, path)]:
            inputs = torch.stack([states[path[:-1]] for path in paths])
            yield _Rows(request, self._branch_span(request, [path[-1] for path in paths]), inputs, paths)

    def _run(self, batch: list[_Rows], depth: int) -> dict[tuple[DraftRequestState, Path], list[DraftToken]]:
        if not batch:
            return {}
        seqs, inputs = [rows.seq for rows in batch], torch.cat([rows.inputs for rows in batch])
        states, logits = self._runner.run(seqs, inputs, self._runner.head.stage_of(depth))
        places = [(rows.request, path) for rows in batch for path in rows.answered]
        for (request, path), state in zip(places, states, strict=True):
            self._states[request.key][path] = state
        return dict(zip(places, propose_from_logits(places, logits, None), strict=True))

    def _root_spans(self, request: DraftRequestState) -> list[SequenceInput]:
        return [self._branch_span(request, request.tokens[-1:])]

    def _has_room(self, request: DraftRequestState, path: Path) -> bool:
        return True

    def _branch_span(self, request: DraftRequestState, tokens: list[int]) -> SequenceInput:
        return SequenceInput(tokens, 0, (), range(len(tokens)))


class AttendingHeadDrafter(HeadDrafter):
    """Accepted guesses are read again, from the target's real features, so their own slots are never kept."""

    hidden_state_need = "all"

    def __init__(self, name: str, runner: HeadRunner) -> None:
        super().__init__(name, runner)
        self._pool = BlockPool(runner.num_blocks, runner.block_size, runner.max_idle_blocks)
        self._prefixes = PrefixCache(self._pool)
        self._slots: dict[int, Slots] = {}

    def first_uncomputed(self, request: DraftRequestState) -> int:
        slots, last = self._slots_of(request), len(request.tokens) - 2
        return min(slots.num_committed, last) if slots.blocks else self._prefixes.num_cached(slots.block_table, last)

    def forget(self, request: DraftRequestState) -> None:
        super().forget(request)
        if slots := self._slots.pop(request.key, None):
            self._prefixes.release(slots.block_table)

    def _slots_of(self, request: DraftRequestState) -> Slots:
        if request.key not in self._slots:  # the first token is in no row, and yet shapes all features
            self._slots[request.key] = Slots(
                BlockTable([], ascii((request.tokens[0], request.cache_salt))), num_skipped=1
            )
        return self._slots[request.key].following(request.tokens)

    def _root_spans(self, request: DraftRequestState) -> list[SequenceInput]:
        slots, first = self._slots_of(request), self.first_uncomputed(request)
        tokens = slots.tokens
        slots.drop_guesses()
        if len(tokens) > (
            self._pool.room(slots.blocks) if slots.blocks else self._prefixes.room(slots.block_table, first)
        ):
            return []
        if not slots.blocks:
            self._prefixes.start(slots.block_table, first)
        slots.num_committed = min(len(tokens), first + MAX_PREFILL_PER_STEP, request.hidden_states.end)
        self._pool.resize(slots.blocks, slots.num_committed)
        if is_whole := slots.num_committed == len(tokens):
            slots.slot_of_path[()] = len(tokens) - 1
        return slots.seqs(tokens[first : slots.num_committed], int(is_whole), self._runner.max_num_tokens)

    def _has_room(self, request: DraftRequestState, path: Path) -> bool:
        slots = self._slots[request.key]
        max_slots = min(self._pool.room(slots.blocks), slots.num_committed + self._runner.max_num_tokens)
        return slots.add_guess(path, max_slots, self._runner.head.context)

    def _branch_span(self, request: DraftRequestState, tokens: list[int]) -> SequenceInput:
        slots = self._slots[request.key]
        self._pool.resize(slots.blocks, slots.num_slots)
        return slots.seqs(tokens, len(tokens), self._runner.max_num_tokens)[0]

    def _run(self, batch: list[_Rows], depth: int) -> dict[tuple[DraftRequestState, Path], list[DraftToken]]:
        guesses = super()._run(batch, depth)
        if depth:
            return guesses
        for request, seq, _, _ in batch:
            # The last row may be read again, so its block is not final.
            self._prefixes.publish(self._slots[request.key].block_table, min(seq.num_slots, len(request.tokens) - 2))
        return guesses


def create(method: str, spec: DrafterSpec, load_head: LoadHead) -> Drafter:
    assert spec.model and spec.target
    target = Target(spec.target)
    head = read_head(method, Files(spec.model.checkpoint), target)
    runner = load_head(spec.model, head, target.whole_config)
    return (AttendingHeadDrafter if head.attention else HeadDrafter)(method, runner)

"""Drafts with any head. A guess needs its parent's state, so each depth of the trees takes one pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.drafters.base import MAX_READ_PER_STEP, Drafter, DraftStream, Guess, Path
from outrider.drafters.from_logits import guesses_from_logits
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.loading import read_head
from outrider.drafters.learned.target import Target
from outrider.drafters.methods import DrafterSpec, LoadHead
from outrider.drafters.slots import Slots
from outrider.models.batch import Span
from outrider.models.features import STORED
from outrider.models.head import HeadRunner
from outrider.sched.blocks import BlockPool
from outrider.sched.costs import PassCosts
from outrider.sched.messages import FeatureNeed
from outrider.sched.prefixes import Lease, PrefixCache


class _Rows(NamedTuple):
    stream: DraftStream
    span: Span
    inputs: Tensor
    answered: list[Path]  # by its wanted rows


class HeadDrafter(Drafter):
    """For a head that reads only the last position. Row p pairs the features at p with the token after p."""

    feature_need: FeatureNeed = "last"

    def __init__(self, name: str, runner: HeadRunner) -> None:
        self.name = name
        self.costs = PassCosts(runner.measure_passes(), runner.max_rows)
        self._runner = runner
        self._states: dict[int, dict[Path, Tensor]] = {}

    def first_unread(self, stream: DraftStream) -> int:
        return len(stream.tokens) - 2

    def num_unread(self, stream: DraftStream) -> int | None:
        first, rows = self.first_unread(stream), stream.features
        return len(stream.tokens) - 1 - first if rows.start <= first < rows.end else None

    def forget(self, stream: DraftStream) -> None:
        self._states.pop(stream.key, None)

    def guess(self, places: Sequence[tuple[DraftStream, Path]]) -> list[list[Guess]]:
        waves: dict[int, dict[DraftStream, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for stream, path in places:
            waves[len(path)][stream].append(path)
        guesses: dict[tuple[DraftStream, Path], list[Guess]] = {}
        for depth in sorted(depth for depth in waves if depth < self._runner.head.max_depth):
            batch: list[_Rows] = []
            num_rows = 0
            for stream, paths in waves[depth].items():
                for rows in self._branches(stream, paths) if depth else self._root(stream):
                    if (num_rows := num_rows + len(rows.inputs)) > self._runner.max_rows:
                        guesses |= self._run(batch, depth)
                        batch, num_rows = [], len(rows.inputs)
                    batch.append(rows)
            guesses |= self._run(batch, depth)
        return [guesses.get(place, []) for place in places]

    def _root(self, stream: DraftStream) -> Iterator[_Rows]:
        self._states[stream.key] = {}
        if self.num_unread(stream) is None:  # another request has just taken the room of its cached prefix
            return
        first = self.first_unread(stream)
        for span in self._root_spans(stream):
            end = first + len(span.tokens)
            features = torch.frombuffer(stream.features.read(first, end), dtype=STORED).view(end - first, -1)
            yield _Rows(stream, span, features, [()] if span.wanted else [])
            first = end

    def _branches(self, stream: DraftStream, paths: list[Path]) -> Iterator[_Rows]:
        states = self._states.get(stream.key, {})
        if paths := [path for path in paths if path[:-1] in states and self._has_room(stream, path)]:
            inputs = torch.stack([states[path[:-1]] for path in paths])
            yield _Rows(stream, self._branch_span(stream, [path[-1] for path in paths]), inputs, paths)

    def _run(self, batch: list[_Rows], depth: int) -> dict[tuple[DraftStream, Path], list[Guess]]:
        if not batch:
            return {}
        spans, inputs = [rows.span for rows in batch], torch.cat([rows.inputs for rows in batch])
        states, logits = self._runner.run(spans, inputs, self._runner.head.stage_of(depth))
        places = [(rows.stream, path) for rows in batch for path in rows.answered]
        for (stream, path), state in zip(places, states, strict=True):
            self._states[stream.key][path] = state
        return dict(zip(places, guesses_from_logits(places, logits, None), strict=True))

    def _root_spans(self, stream: DraftStream) -> list[Span]:
        return [self._branch_span(stream, stream.tokens[-1:])]

    def _has_room(self, stream: DraftStream, path: Path) -> bool:
        return True

    def _branch_span(self, stream: DraftStream, tokens: list[int]) -> Span:
        return Span(tokens, 0, (), range(len(tokens)))


class AttendingHeadDrafter(HeadDrafter):
    """Accepted guesses are read again, from the target's real features, so their own slots are never kept."""

    feature_need = "all"

    def __init__(self, name: str, runner: HeadRunner) -> None:
        super().__init__(name, runner)
        self._pool = BlockPool(runner.num_blocks, runner.block_size, runner.max_idle_blocks)
        self._prefixes = PrefixCache(self._pool)
        self._slots: dict[int, Slots] = {}

    def first_unread(self, stream: DraftStream) -> int:
        slots, last = self._slots_of(stream), len(stream.tokens) - 2
        return min(slots.num_committed, last) if slots.blocks else self._prefixes.num_cached(slots.lease, last)

    def forget(self, stream: DraftStream) -> None:
        super().forget(stream)
        if slots := self._slots.pop(stream.key, None):
            self._prefixes.release(slots.lease)

    def _slots_of(self, stream: DraftStream) -> Slots:
        if stream.key not in self._slots:  # the first token is in no row, and yet shapes all features
            self._slots[stream.key] = Slots(Lease([], ascii((stream.tokens[0], stream.cache_salt))), num_skipped=1)
        return self._slots[stream.key].following(stream.tokens)

    def _root_spans(self, stream: DraftStream) -> list[Span]:
        slots, first = self._slots_of(stream), self.first_unread(stream)
        tokens = slots.tokens
        slots.drop_guesses()
        if len(tokens) > (self._pool.room(slots.blocks) if slots.blocks else self._prefixes.room(slots.lease, first)):
            return []
        if not slots.blocks:
            self._prefixes.start(slots.lease, first)
        slots.num_committed = min(len(tokens), first + MAX_READ_PER_STEP, stream.features.end)
        self._pool.resize(slots.blocks, slots.num_committed)
        if is_whole := slots.num_committed == len(tokens):
            slots.slot_of_path[()] = len(tokens) - 1
        return slots.spans(tokens[first : slots.num_committed], int(is_whole), self._runner.max_rows)

    def _has_room(self, stream: DraftStream, path: Path) -> bool:
        slots = self._slots[stream.key]
        max_slots = min(self._pool.room(slots.blocks), slots.num_committed + self._runner.max_rows)
        return slots.add_guess(path, max_slots, self._runner.head.context)

    def _branch_span(self, stream: DraftStream, tokens: list[int]) -> Span:
        slots = self._slots[stream.key]
        self._pool.resize(slots.blocks, slots.num_slots)
        return slots.spans(tokens, len(tokens), self._runner.max_rows)[0]

    def _run(self, batch: list[_Rows], depth: int) -> dict[tuple[DraftStream, Path], list[Guess]]:
        guesses = super()._run(batch, depth)
        if depth:
            return guesses
        for stream, span, _, _ in batch:
            # The last row may be read again, so its block is not final.
            self._prefixes.publish(self._slots[stream.key].lease, min(span.num_slots, len(stream.tokens) - 2))
        return guesses


def create(method: str, spec: DrafterSpec, load_head: LoadHead) -> Drafter:
    assert spec.model and spec.target
    target = Target(spec.target)
    head = read_head(method, Files(spec.model.checkpoint), target)
    runner = load_head(spec.model, head, target.whole_config)
    return (AttendingHeadDrafter if head.attention else HeadDrafter)(method, runner)

"""Fits the tokens of a step into the few shapes that a vendor's compiler has built."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.models.base import Runner
from outrider.models.batch import SequenceInput
from outrider.pass_costs import measure_passes

# For fewer tokens, repeating a decode pass over all requests is faster than a prefill pass for each.
_MIN_PREFILL_TOKENS = 3


class Shape(NamedTuple):
    batch: int  # requests
    tokens: int  # of each request
    context: int  # cache slots of each request, the new ones included
    last_only: bool = False  # it gives logits only for each request's last real token


@dataclass(slots=True)
class Piece:
    """Consecutive tokens of a sequence."""

    seq: SequenceInput
    indices: range  # into the sequence's tokens
    outputs: dict[int, int]  # for each of the sequence's logits indices, its row in the step's logits

    @property
    def slots(self) -> range:
        return range(self.seq.first_slot + self.indices.start, self.seq.first_slot + self.indices.stop)

    @property
    def tokens(self) -> Sequence[int]:
        return self.seq.tokens[self.indices.start : self.indices.stop]

    def logits_indices(self) -> list[tuple[int, int]]:
        """Counted from the piece's first token, each with its row in the step's logits."""
        return [(index - self.indices.start, self.outputs[index]) for index in self.indices if index in self.outputs]


def ladder(first: int, last: int, factor: int) -> list[int]:
    """Sizes that grow by `factor` and end at `last`."""
    return [first, *ladder(first * factor, last, factor)] if first < last else [last]


def padded(rows: Iterable[Sequence[int]], size: tuple[int, int], filler: int, dtype: type[np.integer]) -> np.ndarray:
    table = np.full(size, filler, dtype)
    for line, row in zip(table, rows, strict=False):
        line[: len(row)] = row
    return table


class Buckets:
    def __init__(self, shapes: Iterable[Shape]) -> None:
        self.shapes = sorted(set(shapes), key=lambda each: (each.last_only, each.batch * each.tokens, each.context))
        self._max_num_tokens = max(shape.tokens for shape in self.shapes if not shape.last_only)
        self._max_prefill_tokens = max((shape.tokens for shape in self.shapes if shape.last_only), default=0)

    def passes(self, seqs: Sequence[SequenceInput]) -> Iterator[tuple[Shape, list[Piece]]]:
        """Covers each token once, and a sequence's tokens in order. Short pieces fill up the batches of long ones."""
        pending, num_outputs = [], 0
        for seq in seqs:
            outputs = {index: row for row, index in enumerate(seq.logits_indices, num_outputs)}
            pending.append(self._piece(seq, 0, outputs))
            num_outputs += len(seq.logits_indices)
        while pending:
            pending.sort(key=lambda piece: (-len(piece.indices), -piece.slots.stop))
            shape, count = self._fill(pending)
            pieces, pending = pending[:count], pending[count:]
            yield shape, pieces
            unfinished = (piece for piece in pieces if piece.indices.stop < len(piece.seq.tokens))
            pending += [self._piece(piece.seq, piece.indices.stop, piece.outputs) for piece in unfinished]

    def _piece(self, seq: SequenceInput, first: int, outputs: dict[int, int]) -> Piece:
        until_logits = min((index + 1 for index in outputs if index >= first), default=len(seq.tokens)) - first
        if self._max_prefill_tokens and until_logits >= max(self._max_num_tokens + 1, _MIN_PREFILL_TOKENS):
            count = min(until_logits, self._max_prefill_tokens)
        else:
            count = min(len(seq.tokens) - first, self._max_num_tokens)
        return Piece(seq, range(first, first + count), outputs)

    def _fill(self, pieces: list[Piece]) -> tuple[Shape, int]:
        """The cheapest of the shapes that take most of the leading pieces, the first of which is the widest."""
        fitting = [shape for shape in self.shapes if shape.tokens >= len(pieces[0].indices)]
        for count, piece in enumerate(pieces):
            roomy = [shape for shape in fitting if shape.batch > count and shape.context >= piece.slots.stop]
            if not roomy:
                assert count, f"no shape has {len(piece.indices)} tokens and {piece.slots.stop} slots"
                return fitting[0], count
            fitting = [shape for shape in roomy if shape.last_only == roomy[0].last_only]
        return fitting[0], len(pieces)


class BucketedRunner(Runner):
    draft_width: int  # the tokens of a request whose draft is of a usual size

    def measure_passes(self) -> dict[int, float]:
        """Spreads the tokens over requests, as steps do: one long sequence would take the shapes for prefill."""
        width = min(self.draft_width, self.capabilities.block_size, self.max_model_len)

        def run(num_tokens: int) -> None:
            sizes = [min(width, num_tokens - first) for first in range(0, num_tokens, width)]
            self.forward([SequenceInput([0] * size, 0, [block], range(size)) for block, size in enumerate(sizes)])

        return measure_passes(run, min(self.max_num_tokens, width * self.num_blocks))

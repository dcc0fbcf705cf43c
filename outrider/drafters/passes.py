"""Packs a drafter's sequences into forward passes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from outrider.drafters.base import DraftRequestState, DraftToken, Path
from outrider.models.batch import SequenceInput

Node = tuple[DraftRequestState, Path]


class PassItem(NamedTuple):
    request: DraftRequestState
    seq: SequenceInput
    paths: list[Path]  # one for each of its `logits_indices`
    hidden_states: Any = None  # a draft head's input tensor


class PassPacker:
    def __init__(
        self, max_num_tokens: int, run: Callable[[list[PassItem], list[Node]], list[list[DraftToken]]]
    ) -> None:
        """`run` makes one forward pass, and proposes the children of the given tree nodes."""
        self.pending: list[PassItem] = []
        self.proposals: dict[Node, list[DraftToken]] = {}
        self._max_num_tokens, self._run, self._num_tokens = max_num_tokens, run, 0

    def add(self, item: PassItem) -> None:
        if self._num_tokens + len(item.seq.tokens) > self._max_num_tokens:
            self.flush()
        self.pending.append(item)
        self._num_tokens += len(item.seq.tokens)

    def flush(self) -> None:
        if self.pending:
            nodes = [(item.request, path) for item in self.pending for path in item.paths]
            self.proposals.update(zip(nodes, self._run(self.pending, nodes), strict=True))
            self.pending, self._num_tokens = [], 0

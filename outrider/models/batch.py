"""The input of one forward pass: several requests' tokens laid end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from outrider.kv_cache.block_pool import slot_address
from outrider.protocol.messages import MAX_UNVERIFIED, StateUpdate


@dataclass(slots=True)
class SequenceInput:
    """One request's new tokens. They fill its KV cache slots from `first_slot` on."""

    tokens: Sequence[int]
    first_slot: int
    blocks: Sequence[int]
    logits_indices: Sequence[int]  # into `tokens`: those whose logits are needed
    # A request's last slots, old or new, may form a tree: this gives the parent slot of each of them.
    # The slots before the tree are its trunk, where a slot's number is its position.
    tree: Sequence[int] = ()
    state: StateUpdate | None = None  # for a recurrent model, whose trees must be chains

    @property
    def num_slots(self) -> int:
        return self.first_slot + len(self.tokens)

    def addresses(self, slots: Iterable[int], block_size: int) -> list[int]:
        return [slot_address(self.blocks, slot, block_size) for slot in slots]

    def checked_state(self) -> StateUpdate:
        """The kernels check no bounds. The saved inputs of unverified tokens are either added to or replaced."""
        state, first, end = self.state, self.first_slot, self.num_slots
        assert state and 0 <= first - state.position <= MAX_UNVERIFIED and 0 <= end - state.verified <= MAX_UNVERIFIED
        assert state.verified == state.position or state.verified >= first
        return state

    def tree_positions(self) -> list[int]:
        """Of each slot of the tree, old or new."""
        trunk = self.num_slots - len(self.tree)
        in_tree: list[int] = []
        for parent in self.tree:
            in_tree.append(trunk if parent < trunk else in_tree[parent - trunk] + 1)
        return in_tree

    def positions(self) -> list[int]:
        trunk = self.num_slots - len(self.tree)
        return [*range(self.first_slot, trunk), *self.tree_positions()[max(0, self.first_slot - trunk) :]]


class FlatBatch:
    def __init__(self, seqs: Sequence[SequenceInput]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        logits_indices: list[int] = []
        for seq in seqs:
            logits_indices += [len(tokens) + index for index in seq.logits_indices]
            tokens += seq.tokens
            positions += seq.positions()
        self.seqs = seqs
        self.tokens = np.array(tokens, np.int64)
        self.positions = np.array(positions, np.int64)
        self.logits_indices = np.array(logits_indices, np.int64)


def collapse_moves(moves: Sequence[tuple[int, int]]) -> tuple[list[int], list[int]]:
    """The sources and targets of copies made all at once, with the effect of `moves` made in order."""
    source_of: dict[int, int] = {}
    for source, target in moves:
        source_of[target] = source_of.get(source, source)
    return list(source_of.values()), list(source_of)

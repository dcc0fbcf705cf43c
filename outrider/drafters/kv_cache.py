"""How a drafter with attention lays a request out in its own cache."""

import itertools
from dataclasses import dataclass, field

from outrider.drafters.base import Path
from outrider.kv_cache.prefix_cache import BlockTable
from outrider.models.batch import SequenceInput


@dataclass
class Slots:
    """A request's committed tokens, then the guesses of its last step."""

    block_table: BlockTable
    num_skipped: int  # of the request's tokens, which have no slot
    num_committed: int = 0
    slot_of_path: dict[Path, int] = field(default_factory=dict)
    parent_slots: list[int] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.block_table.tokens

    @property
    def blocks(self) -> list[int]:
        return self.block_table.blocks

    @property
    def num_slots(self) -> int:
        return self.num_committed + len(self.parent_slots)

    def following(self, request_tokens: list[int]) -> "Slots":
        self.tokens.extend(request_tokens[len(self.tokens) + self.num_skipped :])
        return self

    def drop_guesses(self) -> None:
        self.slot_of_path, self.parent_slots = {}, []

    def add_guess(self, path: Path, max_slots: int, max_positions: int) -> bool:
        """False if its parent has no slot, or it does not fit."""
        fits = self.num_slots < max_slots and self.num_committed + len(path) <= max_positions
        if not fits or path[:-1] not in self.slot_of_path:
            return False
        self.slot_of_path[path] = self.num_slots
        self.parent_slots.append(self.slot_of_path[path[:-1]])
        return True

    def seqs(self, tokens: list[int], num_logits: int, max_num_tokens: int) -> list[SequenceInput]:
        """For the last slots. Cut from the end, so that the last span has all the rows that need logits."""
        first_slot, cuts = self.num_slots - len(tokens), sorted({0, *range(len(tokens), 0, -max_num_tokens)})
        seqs = [SequenceInput(tokens[a:b], first_slot + a, self.blocks, ()) for a, b in itertools.pairwise(cuts)]
        for last in seqs[-1:]:
            last.logits_indices, last.tree = range(len(last.tokens) - num_logits, len(last.tokens)), self.parent_slots
        return seqs

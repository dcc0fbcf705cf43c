"""Hands out the blocks of one paged cache."""

import heapq


class BlockPool:
    """Lowest numbers first, so that memory which was never needed is never touched."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._returned: list[int] = []
        self._num_touched = 0

    @property
    def num_free(self) -> int:
        return self.num_blocks - self._num_touched + len(self._returned)

    def room(self, blocks: list[int]) -> int:
        """The most slots that `blocks` can grow to."""
        return (len(blocks) + self.num_free) * self.block_size

    def resize(self, blocks: list[int], num_slots: int) -> None:
        """Grows or shrinks `blocks` in place, to hold just `num_slots`."""
        assert num_slots <= self.room(blocks)
        needed = -(-num_slots // self.block_size)
        while len(blocks) > needed:
            heapq.heappush(self._returned, blocks.pop())
        while len(blocks) < needed:
            blocks.append(self._take())

    def compaction(self, blocks: list[int], first_slot: int, slots: list[int]) -> list[tuple[int, int]]:
        """The copies, between slot addresses, that put the rising `slots` in a row from `first_slot`."""

        def address(slot: int) -> int:
            return blocks[slot // self.block_size] * self.block_size + slot % self.block_size

        return [(address(slot), address(place)) for place, slot in enumerate(slots, first_slot) if slot != place]

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._num_touched += 1
        return self._num_touched - 1

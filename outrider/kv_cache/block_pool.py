"""Hands out the blocks of one paged cache."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence


def slot_address(blocks: Sequence[int], slot: int, block_size: int) -> int:
    """Where in the cache a request with these blocks has this slot."""
    return blocks[slot // block_size] * block_size + slot % block_size


class BlockPool:
    """Lowest numbers first, so that memory which was never needed is never touched.

    A published block outlives its holders. It is then idle: free, but the last to be taken, oldest first.
    """

    def __init__(self, num_blocks: int, block_size: int, max_idle: int = 0) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.max_idle = max_idle
        self._returned: list[int] = []
        self._num_touched = 0
        self._num_holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of_digest: dict[bytes, int] = {}
        self._digest_of_block: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._num_holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    def room(self, blocks: list[int]) -> int:
        """The most slots that `blocks` can grow to."""
        return (len(blocks) + self.num_free) * self.block_size

    def resize(self, blocks: list[int], num_slots: int) -> None:
        """Grows or shrinks `blocks` in place, to hold just `num_slots`."""
        assert num_slots <= self.room(blocks)
        needed = -(-num_slots // self.block_size)
        while len(blocks) > needed:
            self.drop(blocks.pop())  # last first, so that a text is evicted from its end
        while len(blocks) < needed:
            blocks.append(self.take())

    def compaction(self, blocks: list[int], first_slot: int, slots: list[int]) -> list[tuple[int, int]]:
        """The copies, between slot addresses, that put the rising `slots` in a row from `first_slot`."""

        def address(slot: int) -> int:
            return slot_address(blocks, slot, self.block_size)

        return [(address(slot), address(place)) for place, slot in enumerate(slots, first_slot) if slot != place]

    def take(self) -> int:
        if not self._returned and self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self.hold(self._num_touched - 1)
        if not self._returned:
            self._evict(next(iter(self._idle)))
        return self.hold(heapq.heappop(self._returned))

    def hold(self, block: int) -> int:
        self._idle.pop(block, None)
        self._num_holders[block] += 1
        return block

    def is_held(self, block: int) -> bool:
        return block in self._num_holders

    def drop(self, block: int) -> None:
        self._num_holders[block] -= 1
        if self._num_holders[block]:
            return
        del self._num_holders[block]
        if block not in self._digest_of_block:
            heapq.heappush(self._returned, block)
            return
        self._idle[block] = None
        if len(self._idle) > self.max_idle:
            self._evict(next(iter(self._idle)))

    def publish(self, block: int, digest: bytes) -> None:
        """From now on nothing may write to the block. Of two with one digest, the first stays."""
        if digest not in self._block_of_digest:
            self._block_of_digest[digest], self._digest_of_block[block] = block, digest

    def find(self, digest: bytes) -> int | None:
        return self._block_of_digest.get(digest)

    def discard(self, digest: bytes) -> None:
        if (block := self.find(digest)) is not None and block in self._idle:
            self._evict(block)

    def _evict(self, block: int) -> None:
        del self._idle[block], self._block_of_digest[self._digest_of_block.pop(block)]
        heapq.heappush(self._returned, block)

"""Finds and publishes the blocks that requests with one prefix can share."""

import bisect
import hashlib
from array import array
from dataclasses import dataclass, field

from outrider.sched.blocks import BlockPool
from outrider.sched.messages import StateUse


@dataclass(eq=False)
class Lease:
    """What one request holds of a cache."""

    tokens: list[int]  # the request's own list, so committed tokens only
    salt: str | None
    blocks: list[int] = field(default_factory=list)
    num_published: int = 0  # blocks
    _digests: dict[int, list[bytes]] = field(default_factory=dict)  # by block size, which scorers may differ in

    def digest(self, index: int, block_size: int) -> bytes:
        """Stands for the salt and all tokens up to the end of block `index`."""
        if block_size not in self._digests:
            self._digests[block_size] = [hashlib.sha256(b"salt" + ascii(self.salt).encode()).digest()]
        chain = self._digests[block_size]
        assert (index + 1) * block_size <= len(self.tokens)
        while len(chain) < index + 2:
            block = array("q", self.tokens[(len(chain) - 1) * block_size : len(chain) * block_size])
            chain.append(hashlib.sha256(b"link" + chain[-1] + block.tobytes()).digest())
        return chain[index + 1]


class PrefixCache:
    """`limit` is the most tokens that a request may skip, since it needs the logits of the rows after them."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.is_enabled = pool.max_idle > 0
        self._block_size = pool.block_size

    def num_cached(self, lease: Lease, limit: int) -> int:
        return len(self._match(lease, limit)) * self._block_size

    def room(self, lease: Lease, limit: int) -> int:
        """The most slots that a lease which starts now can grow to."""
        return self.pool.room([block for block in self._match(lease, limit) if self.pool.is_held(block)])

    def will_gain(self, lease: Lease, limit: int, other: Lease) -> bool:
        """Whether `other`, which has started, is about to compute the first block that `lease` lacks."""
        index = self.num_cached(lease, limit) // self._block_size
        return (
            self.is_enabled
            and other.num_published <= index < min(limit, len(other.tokens)) // self._block_size
            and self._digest(lease, index) == self._digest(other, index)
        )

    def num_shared(self, lease: Lease, limit: int, other: Lease) -> int:
        """The tokens in the whole blocks that both begin with."""
        indices = range(min(limit, len(other.tokens)) // self._block_size)
        num_blocks = bisect.bisect(indices, False, key=lambda i: self._digest(lease, i) != self._digest(other, i))
        return num_blocks * self._block_size

    def start(self, lease: Lease, limit: int) -> int:
        """Gives an empty lease its cached prefix, and returns that prefix's length."""
        lease.blocks += map(self.pool.hold, self._match(lease, limit))
        lease.num_published = len(lease.blocks)
        return len(lease.blocks) * self._block_size

    def use_state(self, lease: Lease, settled: int) -> StateUse | None:
        """For a recurrent model, what the request's next pass does with its state."""
        return None

    def publish(self, lease: Lease, num_computed: int) -> None:
        while self.is_enabled and lease.num_published < num_computed // self._block_size:
            self.pool.publish(lease.blocks[lease.num_published], self._digest(lease, lease.num_published))
            lease.num_published += 1

    def release(self, lease: Lease) -> None:
        self.pool.resize(lease.blocks, 0)
        lease.num_published = 0

    def _digest(self, lease: Lease, index: int) -> bytes:
        return lease.digest(index, self._block_size)

    def _match(self, lease: Lease, limit: int) -> list[int]:
        blocks: list[int] = []
        for index in range(limit // self._block_size if self.is_enabled else 0):
            if (block := self.pool.find(self._digest(lease, index))) is None:
                break
            blocks.append(block)
        return blocks

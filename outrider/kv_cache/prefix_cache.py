"""Finds and publishes the blocks that requests with one prefix can share."""

import bisect
import hashlib
from array import array
from dataclasses import dataclass, field

from outrider.kv_cache.block_pool import BlockPool
from outrider.protocol.messages import StateUpdate


@dataclass(eq=False)
class BlockTable:
    """One request's blocks, and the hashes of the prefixes that they hold."""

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
    """`limit` is the most tokens that a request may skip, since it needs the logits of those after them."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.is_enabled = pool.max_idle > 0  # without room for one block, nothing is hashed
        self._block_size = pool.block_size

    def num_cached(self, table: BlockTable, limit: int) -> int:
        return len(self._match(table, limit)) * self._block_size

    def room(self, table: BlockTable, limit: int) -> int:
        """The most slots that a request which starts now can grow to."""
        return self.pool.room([block for block in self._match(table, limit) if self.pool.is_held(block)])

    def will_hit(self, table: BlockTable, limit: int, other: BlockTable) -> bool:
        """Whether `other`, which has started, is about to compute the first block that `table` lacks."""
        index = self.num_cached(table, limit) // self._block_size
        return (
            self.is_enabled
            and other.num_published <= index < min(limit, len(other.tokens)) // self._block_size
            and self._digest(table, index) == self._digest(other, index)
        )

    def num_shared(self, table: BlockTable, limit: int, other: BlockTable) -> int:
        """The tokens in the whole blocks that both begin with."""
        indices = range(min(limit, len(other.tokens)) // self._block_size)
        num_blocks = bisect.bisect(indices, False, key=lambda i: self._digest(table, i) != self._digest(other, i))
        return num_blocks * self._block_size

    def start(self, table: BlockTable, limit: int) -> int:
        """Gives an empty table its cached prefix, and returns that prefix's length."""
        table.blocks += map(self.pool.hold, self._match(table, limit))
        table.num_published = len(table.blocks)
        return len(table.blocks) * self._block_size

    def plan_state_update(self, table: BlockTable, verified: int) -> StateUpdate | None:
        """For a recurrent model, what the request's next pass does with its state."""
        return None

    def publish(self, table: BlockTable, num_computed: int) -> None:
        while self.is_enabled and table.num_published < num_computed // self._block_size:
            self.pool.publish(table.blocks[table.num_published], self._digest(table, table.num_published))
            table.num_published += 1

    def release(self, table: BlockTable) -> None:
        self.pool.resize(table.blocks, 0)
        table.num_published = 0

    def _digest(self, table: BlockTable, index: int) -> bytes:
        return table.digest(index, self._block_size)

    def _match(self, table: BlockTable, limit: int) -> list[int]:
        blocks: list[int] = []
        for index in range(limit // self._block_size if self.is_enabled else 0):
            if (block := self.pool.find(self._digest(table, index))) is None:
                break
            blocks.append(block)
        return blocks

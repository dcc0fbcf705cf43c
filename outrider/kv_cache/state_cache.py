"""Prefix caching for recurrent models, which resume only where a state was saved."""

from dataclasses import dataclass, field

from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.prefix_cache import BlockTable, PrefixCache
from outrider.protocol.messages import StateUpdate


@dataclass
class _StateSlots:
    """A running request's state slots."""

    slot: int
    source: int | None
    position: int
    num_first_tokens: int  # that it had when it started
    resume_points: tuple[int, ...]  # positions at which other requests are likely to resume
    borrowed: list[int]  # the saved state that it starts from, until a pass has copied it
    saves: list[tuple[int, int]] = field(default_factory=list)  # asked for, and not yet known to be written
    last_reply_state: bytes | None = None


class StatePrefixCache(PrefixCache):
    """States have a pool of their own, and are published under the digest of the block that ends where they stand."""

    def __init__(self, pool: BlockPool, states: BlockPool) -> None:
        super().__init__(pool)
        self.states = states
        self.is_enabled = self.is_enabled and states.max_idle > 0
        self._held: dict[BlockTable, _StateSlots] = {}

    def room(self, table: BlockTable, limit: int) -> int:
        return super().room(table, limit) if self.states.num_free >= 2 else 0  # its own slot, and one to copy

    def start(self, table: BlockTable, limit: int) -> int:
        branch = len(super()._match(table, limit)) * self._block_size
        position = super().start(table, limit)
        source = self.states.find(self._digest_at(table, position)) if position else None
        borrowed = [] if source is None else [self.states.hold(source)]
        resume_points = (branch, self._boundary(len(table.tokens) - 1))
        self._held[table] = _StateSlots(
            self.states.take(), source, position, len(table.tokens), resume_points, borrowed
        )
        return position

    def plan_state_update(self, table: BlockTable, verified: int) -> StateUpdate:
        held = self._held[table]
        saves = [
            (position, self.states.take())
            for position in sorted({*held.resume_points, self._boundary(verified)})
            if self.is_enabled
            and held.position < position <= verified
            and self.states.num_free
            and self.states.find(self._digest_at(table, position)) is None
        ]
        use = StateUpdate(held.source, held.position, held.slot, verified, saves)
        held.source, held.position = held.slot, verified
        held.saves += saves
        return use

    def publish(self, table: BlockTable, num_computed: int) -> None:
        super().publish(table, num_computed)
        held = self._held[table]
        self.states.resize(held.borrowed, 0)
        while held.saves and held.saves[0][0] <= num_computed:
            position, slot = held.saves.pop(0)
            digest = self._digest_at(table, position)
            if position > held.num_first_tokens:  # one long reply must not push out every prompt's state
                if held.last_reply_state:
                    self.states.discard(held.last_reply_state)
                held.last_reply_state = digest
            self.states.publish(slot, digest)
            self.states.drop(slot)

    def release(self, table: BlockTable) -> None:
        super().release(table)
        if held := self._held.pop(table, None):
            self.states.resize([held.slot, *held.borrowed, *(slot for _, slot in held.saves)], 0)

    def _boundary(self, position: int) -> int:
        return position - position % self._block_size

    def _digest_at(self, table: BlockTable, position: int) -> bytes:
        return self._digest(table, position // self._block_size - 1)

    def _match(self, table: BlockTable, limit: int) -> list[int]:
        blocks = super()._match(table, limit)
        while blocks and self.states.find(self._digest(table, len(blocks) - 1)) is None:
            blocks.pop()
        return blocks


def create_prefix_cache(pool: BlockPool, num_states: int, max_idle_states: int) -> PrefixCache:
    return StatePrefixCache(pool, BlockPool(num_states, 1, max_idle_states)) if num_states else PrefixCache(pool)

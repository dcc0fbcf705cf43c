"""Prefix caching for recurrent models, which resume only where a state was saved."""

from dataclasses import dataclass, field

from outrider.sched.blocks import BlockPool
from outrider.sched.messages import StateUse
from outrider.sched.prefixes import Lease, PrefixCache


@dataclass
class _Held:
    """A running request's state slots."""

    slot: int
    source: int | None
    position: int
    num_first_tokens: int  # that it had when it started
    landmarks: tuple[int, ...]  # positions at which other requests are likely to resume
    borrowed: list[int]  # the saved state that it starts from, until a pass has copied it
    saves: list[tuple[int, int]] = field(default_factory=list)  # asked for, and not yet known to be written
    last_reply_state: bytes | None = None


class StatePrefixCache(PrefixCache):
    """States have a pool of their own, and are published under the digest of the block that ends where they stand."""

    def __init__(self, pool: BlockPool, states: BlockPool) -> None:
        super().__init__(pool)
        self.states = states
        self.is_enabled = self.is_enabled and states.max_idle > 0
        self._held: dict[Lease, _Held] = {}

    def room(self, lease: Lease, limit: int) -> int:
        return super().room(lease, limit) if self.states.num_free >= 2 else 0  # its own slot, and one to copy

    def start(self, lease: Lease, limit: int) -> int:
        branch = len(super()._match(lease, limit)) * self._block_size
        position = super().start(lease, limit)
        source = self.states.find(self._digest_at(lease, position)) if position else None
        borrowed = [] if source is None else [self.states.hold(source)]
        landmarks = (branch, self._boundary(len(lease.tokens) - 1))
        self._held[lease] = _Held(self.states.take(), source, position, len(lease.tokens), landmarks, borrowed)
        return position

    def use_state(self, lease: Lease, settled: int) -> StateUse:
        held = self._held[lease]
        saves = [
            (position, self.states.take())
            for position in sorted({*held.landmarks, self._boundary(settled)})
            if self.is_enabled
            and held.position < position <= settled
            and self.states.num_free
            and self.states.find(self._digest_at(lease, position)) is None
        ]
        use = StateUse(held.source, held.position, held.slot, settled, saves)
        held.source, held.position = held.slot, settled
        held.saves += saves
        return use

    def publish(self, lease: Lease, num_computed: int) -> None:
        super().publish(lease, num_computed)
        held = self._held[lease]
        self.states.resize(held.borrowed, 0)
        while held.saves and held.saves[0][0] <= num_computed:
            position, slot = held.saves.pop(0)
            digest = self._digest_at(lease, position)
            if position > held.num_first_tokens:  # one long reply must not push out every prompt's state
                if held.last_reply_state:
                    self.states.discard(held.last_reply_state)
                held.last_reply_state = digest
            self.states.publish(slot, digest)
            self.states.drop(slot)

    def release(self, lease: Lease) -> None:
        super().release(lease)
        if held := self._held.pop(lease, None):
            self.states.resize([held.slot, *held.borrowed, *(slot for _, slot in held.saves)], 0)

    def _boundary(self, position: int) -> int:
        return position - position % self._block_size

    def _digest_at(self, lease: Lease, position: int) -> bytes:
        return self._digest(lease, position // self._block_size - 1)

    def _match(self, lease: Lease, limit: int) -> list[int]:
        blocks = super()._match(lease, limit)
        while blocks and self.states.find(self._digest(lease, len(blocks) - 1)) is None:
            blocks.pop()
        return blocks


def prefix_cache(pool: BlockPool, num_states: int, max_idle_states: int) -> PrefixCache:
    return StatePrefixCache(pool, BlockPool(num_states, 1, max_idle_states)) if num_states else PrefixCache(pool)

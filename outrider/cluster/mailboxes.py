"""Events that wait for their client to fetch them."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from outrider.actors.transport import Endpoint, Sequencer
from outrider.protocol.messages import Event

POLL_SECONDS = 2.0
LEASE_SECONDS = 15.0  # a client that is silent for longer is assumed dead


@dataclass
class Mailbox:
    """Events stay until a later fetch shows that they arrived, so a retried fetch loses none."""

    push_to: Endpoint | None = None  # a client on this node gets events at once, and fetches only to renew its lease
    last_heard: float = field(default_factory=time.monotonic)
    posts: Sequencer[list[bytes]] = field(default_factory=Sequencer)
    _events: list[Event] = field(default_factory=list)
    _num_dropped: int = 0
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def put(self, events: list[Event]) -> None:
        self._events += events
        self._changed.set()

    async def fetch(self, num_received: int) -> list[Event]:
        self.last_heard = time.monotonic()
        del self._events[: max(0, num_received - self._num_dropped)]
        self._num_dropped = max(self._num_dropped, num_received)
        if not self._events:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._changed.wait()
        return self._events

"""The actor that clients talk to. It starts and watches the roles' actors, and holds no request state."""

import asyncio
import time
from collections import defaultdict
from typing import Any

import ray
from cachetools import LRUCache

from outrider.actors.ray_host import HostActor
from outrider.cluster.service.connection import ServiceInfo
from outrider.cluster.service.mailboxes import LEASE_SECONDS, Mailbox, Sequencer
from outrider.cluster.service.plan import Plan
from outrider.errors import Failure
from outrider.sched import messages as m

_WATCH_SECONDS = 0.5


@ray.remote(num_cpus=0, max_task_retries=5, max_concurrency=100_000, enable_task_events=False)
class Front:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._info: ServiceInfo | None = None
        self._failure: Failure | None = None
        self._settled = asyncio.Event()
        self._mailboxes: dict[str, Mailbox] = {}
        self._expired: LRUCache[str, None] = LRUCache(4096)  # clients that must be told so if they return
        self._sequencers: dict[str, Sequencer] = defaultdict(Sequencer)
        self._actors: dict[str, Any] = {m.FRONT: ray.get_runtime_context().current_actor}
        groups = [plan.roles] if plan.config.placement == "fused" else [[role] for role in plan.roles]
        for roles in groups:
            self._actors |= dict.fromkeys((role.address for role in roles), HostActor.remote())  # type: ignore[attr-defined]
        for roles in groups:
            self._actors[roles[0].address].start.remote(roles, 0, self._actors)
        self._tasks = [asyncio.ensure_future(self._watch(role.address)) for role in plan.roles]
        self._tasks.append(asyncio.ensure_future(self._end_leases()))

    async def describe(self) -> bytes:
        """Waits until the service has started or failed."""
        await self._settled.wait()
        return m.encode((self._info, self._failure))

    async def deliver(self, link: str, number: int, batch: list[bytes]) -> None:
        """From a role's actor."""
        for data in self._sequencers[link].accept(number, batch):
            match message := m.decode_envelope(data).message:
                case m.ToClient(client, events) if client in self._mailboxes:
                    self._mailboxes[client].put(events)
                case m.Serving():
                    self._info = self._plan.info(message)
                    self._settled.set()
                case m.Lost():
                    self._on_lost(message)

    async def post(self, client: str, number: int, batch: list[bytes]) -> None:
        """From a client. It opens the client's mailbox."""
        if client not in self._expired:
            self._mailboxes.setdefault(client, Mailbox())
            for data in self._sequencers[client].accept(number, batch):
                self._actors[m.SCHEDULER].deliver.remote(data)

    async def fetch(self, client: str, num_received: int) -> bytes:
        events: list[m.Event] = []
        if mailbox := self._mailboxes.get(client):
            events = [] if self._failure else await mailbox.fetch(num_received)
        elif not self._failure:
            return m.encode(
                ([], Failure("service", f"the client was silent for {LEASE_SECONDS:g} s and lost its requests"))
            )
        return m.encode((events, self._failure))

    async def stop(self) -> None:
        for address, actor in self._actors.items():
            if address != m.FRONT:
                ray.kill(actor)

    def _tell_scheduler(self, sender: str, message: m.Message) -> None:
        self._actors[m.SCHEDULER].deliver.remote(m.encode(m.Envelope(sender, 0, m.SCHEDULER, message)))

    def _on_lost(self, lost: m.Lost) -> None:
        if lost.address.startswith("proposer") and self._info:
            self._tell_scheduler(m.FRONT, lost)
        elif not self._failure:
            self._failure = lost.failure
            self._settled.set()
            for mailbox in self._mailboxes.values():
                mailbox.put([])

    async def _watch(self, address: str) -> None:
        while True:
            try:
                await self._actors[address].ping.remote()
            except ray.exceptions.RayError as error:
                self._on_lost(m.Lost(address, 0, Failure("service", f"the {address} actor died: {error}")))
                return
            await asyncio.sleep(_WATCH_SECONDS)

    async def _end_leases(self) -> None:
        while True:
            await asyncio.sleep(1)
            for client, mailbox in list(self._mailboxes.items()):
                if time.monotonic() > mailbox.last_heard + LEASE_SECONDS:
                    del self._mailboxes[client]
                    self._expired[client] = None
                    self._sequencers.pop(client, None)
                    self._tell_scheduler(client, m.Cancel(None))

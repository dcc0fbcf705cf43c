"""The actor that clients talk to. It starts and watches the roles' actors, and holds no request state."""

import asyncio
import functools
import time
from typing import Any

import ray
from cachetools import LRUCache

from outrider.actors.links import Endpoint, Links
from outrider.actors.ray_host import HostActor
from outrider.cluster.service.connection import ServiceInfo
from outrider.cluster.service.mailboxes import LEASE_SECONDS, Mailbox
from outrider.cluster.service.plan import Plan
from outrider.errors import Failure
from outrider.sched import messages as m

_WATCH_SECONDS = 10


@ray.remote(num_cpus=0, max_task_retries=5, max_concurrency=100_000, enable_task_events=False)
class Front:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._info: ServiceInfo | None = None
        self._failure: Failure | None = None
        self._settled = asyncio.Event()
        self._mailboxes: dict[str, Mailbox] = {}
        self._expired: LRUCache[str, None] = LRUCache(4096)  # clients that must be told so if they return
        on_message = functools.partial(asyncio.get_event_loop().call_soon_threadsafe, self._on_message)
        self._links = Links(on_message, ray.get_runtime_context().current_actor)
        self._peers = {m.FRONT: self._links.endpoint}
        self._actors: dict[str, Any] = {}
        for roles in [plan.roles] if plan.config.placement == "fused" else [[role] for role in plan.roles]:
            actor = HostActor.remote(roles, incarnation=0)  # type: ignore[attr-defined]
            self._actors |= dict.fromkeys((role.address for role in roles), actor)
        self._tasks = [asyncio.ensure_future(task) for task in (self._start(), self._end_leases())]
        self._tasks += [asyncio.ensure_future(self._watch(address)) for address in self._actors]

    async def describe(self) -> bytes:
        """Waits until the service has started or failed."""
        await self._settled.wait()
        return m.encode((self._info, self._failure))

    async def deliver(self, link: str, number: int, batch: list[bytes]) -> None:
        self._links.receive(link, number, batch)

    async def post(self, client: str, number: int, batch: list[bytes], push_to: Endpoint | None) -> None:
        """From a client. It opens the client's mailbox."""
        if client not in self._expired:
            for data in self._mailboxes.setdefault(client, Mailbox(push_to)).posts.accept(number, batch):
                self._links.send(self._peers[m.SCHEDULER], data)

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
        self._fail(Failure("service", "the service was stopped"))
        await asyncio.sleep(0.01)  # pending fetches take that answer back
        for actor in self._actors.values():
            ray.kill(actor)

    async def _start(self) -> None:
        for address, actor in self._actors.items():
            self._peers[address] = await actor.endpoint.remote()
        for actor in set(self._actors.values()):
            actor.start.remote(self._peers)

    def _on_message(self, data: bytes) -> None:
        match message := m.decode_envelope(data).message:
            case m.ToClient(client, events) if client in self._mailboxes:
                if push_to := self._mailboxes[client].push_to:
                    self._links.send(push_to, data)
                else:
                    self._mailboxes[client].put(events)
            case m.Serving():
                self._info = self._plan.info(message, self._links.endpoint.node)
                self._settled.set()
            case m.Lost():
                self._on_lost(message)

    def _tell_scheduler(self, sender: str, message: m.Message) -> None:
        self._links.send(self._peers[m.SCHEDULER], m.encode(m.Envelope(sender, 0, m.SCHEDULER, message)))

    def _on_lost(self, lost: m.Lost) -> None:
        if lost.address.startswith("proposer") and self._info:
            self._tell_scheduler(m.FRONT, lost)
        else:
            self._fail(lost.failure)

    def _fail(self, failure: Failure) -> None:
        if not self._failure:
            self._failure = failure
            self._settled.set()
            for mailbox in self._mailboxes.values():
                mailbox.put([])

    async def _watch(self, address: str) -> None:
        while True:
            try:
                await self._actors[address].wait.remote(_WATCH_SECONDS)
            except ray.exceptions.ActorUnavailableError:  # it may yet answer
                await asyncio.sleep(1)
            except ray.exceptions.RayError as error:
                self._on_lost(m.Lost(address, 0, Failure("service", f"the {address} actor died: {error}")))
                return

    async def _end_leases(self) -> None:
        while True:
            await asyncio.sleep(1)
            for client, mailbox in list(self._mailboxes.items()):
                if time.monotonic() > mailbox.last_heard + LEASE_SECONDS:
                    del self._mailboxes[client]
                    self._expired[client] = None
                    if mailbox.push_to and all(other.push_to != mailbox.push_to for other in self._mailboxes.values()):
                        self._links.drop(mailbox.push_to)
                    self._tell_scheduler(client, m.Cancel(None))

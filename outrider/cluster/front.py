"""The actor that clients talk to. It supervises the roles' actors, and holds no request state."""

import asyncio
import time
from collections.abc import Iterable

import ray
from cachetools import LRUCache

from outrider.actors.transport import Endpoint, Transport
from outrider.client.connection import OTHER_VERSION, ServiceInfo
from outrider.cluster.mailboxes import LEASE_SECONDS, Mailbox
from outrider.cluster.plan import Plan
from outrider.cluster.supervisor import Supervisor
from outrider.errors import Failure
from outrider.protocol import messages as m

_ON_THE_HEAD = {"node:__internal_head__": 0.001}


# Nothing replaces it, so it runs on the one node that the cluster cannot outlive.
@ray.remote(num_cpus=0, resources=_ON_THE_HEAD, max_task_retries=5, max_concurrency=100_000, enable_task_events=False)
class Front:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._info: ServiceInfo | None = None
        self._failure: Failure | None = None
        self._settled = asyncio.Event()
        self._mailboxes: dict[str, Mailbox] = {}
        self._expired: LRUCache[str, None] = LRUCache(4096)  # clients that must be told so if they return
        loop, actor = asyncio.get_event_loop(), ray.get_runtime_context().current_actor
        self._links = Transport(lambda data: loop.call_soon_threadsafe(self._on_message, data), actor)
        self._scheduler: Endpoint | None = None
        self._scheduler_lost_at = time.monotonic()
        self._held: list[tuple[str, bytes]] = []  # clients' messages, while there is no scheduler
        self._supervisor = Supervisor(plan, self._links.endpoint, self._on_scheduler, self._on_lost)
        self._deadlines = asyncio.ensure_future(self._keep_deadlines())

    async def describe(self, protocol: str | None = None) -> bytes:
        """Waits until the service has started or failed. Every version of a client can read the refusal."""
        if protocol != m.PROTOCOL:
            return m.encode((None, OTHER_VERSION))
        await self._settled.wait()
        return m.encode((self._info, self._failure))

    @ray.method(max_task_retries=-1)  # as in `HostActor`
    async def deliver(self, link: str, number: int, batch: list[bytes]) -> None:
        self._links.receive(link, number, batch)

    async def post(self, client: str, number: int, batch: list[bytes], push_to: Endpoint | None) -> None:
        """From a client. It opens the client's mailbox."""
        if client not in self._expired:
            if client not in self._mailboxes:
                self._mailboxes[client] = Mailbox(push_to if push_to and self._links.reaches_socket(push_to) else None)
            for data in self._mailboxes[client].posts.accept(number, batch):
                if self._scheduler:
                    self._links.send(self._scheduler, data)
                else:
                    self._held.append((client, data))

    async def fetch(self, client: str, num_received: int) -> bytes:
        events: list[m.Event] = []
        if mailbox := self._mailboxes.get(client):
            events = [] if self._failure else await mailbox.fetch(num_received)
        elif not self._failure:
            return m.encode(([], m.LEASE_EXPIRED))
        return m.encode((events, self._failure))

    async def stop(self) -> None:
        self._fail(Failure("service", "the service was stopped"))
        await asyncio.sleep(0.01)  # pending fetches take that answer back
        await self._supervisor.stop()

    def _on_message(self, data: bytes) -> None:
        envelope = m.decode_envelope(data)
        if envelope.sender == m.SCHEDULER and envelope.incarnation != self._supervisor.scheduler_incarnation:
            return
        match message := envelope.message:
            case m.ToClient(client, events):
                self._tell_client(client, events, data)
            case m.Serving():
                self._supervisor.serving = message
                self._info = self._plan.info(message, self._links.endpoint.node)
                self._settled.set()
            case m.Lost():
                self._supervisor.report(message)
            case m.ScaleUpRequest():
                self._supervisor.add_scorer()
            case m.Drained(address):
                self._supervisor.retire(address)

    def _tell_client(self, client: str, events: list[m.Event], data: bytes) -> None:
        if mailbox := self._mailboxes.get(client):
            if mailbox.push_to:
                self._links.send(mailbox.push_to, data)
            else:
                mailbox.put(events)

    def _interrupt(self, clients: Iterable[str], failure: Failure) -> None:
        for client in clients:
            message = m.ToClient(client, [m.Interrupted(failure)])
            self._tell_client(client, message.events, m.encode(m.Envelope(m.FRONT, 0, client, message)))

    def _tell_scheduler(self, sender: str, message: m.Message) -> None:
        if self._scheduler:
            self._links.send(self._scheduler, m.encode(m.Envelope(sender, 0, m.SCHEDULER, message)))

    def _on_scheduler(self, scheduler: Endpoint) -> None:
        self._scheduler = scheduler
        for client, data in self._held:
            if client in self._mailboxes:
                self._links.send(scheduler, data)
        self._held.clear()

    def _on_lost(self, lost: m.Lost) -> None:
        if not self._info:
            self._fail(lost.failure)
        elif lost.address != m.SCHEDULER:
            self._tell_scheduler(m.FRONT, lost)
        elif self._scheduler:
            self._links.drop(self._scheduler)
            self._scheduler, self._scheduler_lost_at = None, time.monotonic()
            self._interrupt(self._mailboxes, m.SCHEDULER_LOST)

    def _fail(self, failure: Failure) -> None:
        if not self._failure:
            self._failure = failure
            self._settled.set()
            for mailbox in self._mailboxes.values():
                mailbox.put([])

    async def _keep_deadlines(self) -> None:
        timeout = self._plan.config.recovery_timeout
        while True:
            await asyncio.sleep(1)
            self._end_leases()
            if self._held and time.monotonic() > self._scheduler_lost_at + timeout:
                failure = Failure("service", f"there has been no scheduler for {timeout:g} s")
                self._interrupt({client for client, _ in self._held}, failure)
                self._held.clear()

    def _end_leases(self) -> None:
        for client, mailbox in list(self._mailboxes.items()):
            if time.monotonic() > mailbox.last_heard + LEASE_SECONDS:
                del self._mailboxes[client]
                self._expired[client] = None
                if mailbox.push_to and all(other.push_to != mailbox.push_to for other in self._mailboxes.values()):
                    self._links.drop(mailbox.push_to)
                self._tell_scheduler(client, m.Cancel(None))

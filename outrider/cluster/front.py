"""The actor that clients talk to. It supervises the roles' actors, and holds no request state."""

import asyncio
import itertools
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

_HEAD_NODE = {"node:__internal_head__": 0.001}


# Nothing replaces it, so it runs on the head node, whose loss ends the cluster anyway.
@ray.remote(num_cpus=0, resources=_HEAD_NODE, max_task_retries=5, max_concurrency=100_000, enable_task_events=False)
class Front:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._info: ServiceInfo | None = None
        self._failure: Failure | None = None
        self._started_or_failed = asyncio.Event()
        self._mailboxes: dict[str, Mailbox] = {}
        self._expired: LRUCache[str, None] = LRUCache(4096)  # clients whose lease expired, to tell if they return
        loop, actor = asyncio.get_event_loop(), ray.get_runtime_context().current_actor
        self._transport = Transport(lambda data: loop.call_soon_threadsafe(self._on_message, data), actor)
        self._scheduler: Endpoint | None = None
        self._scheduler_lost_at = time.monotonic()
        self._pending: list[tuple[str, bytes]] = []  # clients' messages, while there is no scheduler
        self._supervisor = Supervisor(plan, self._transport.endpoint, self._on_scheduler, self._on_lost)
        self._timeouts_task = asyncio.ensure_future(self._check_timeouts())

    async def describe(self, protocol: str | None = None) -> bytes:
        """Waits until the service has started or failed. Every version of a client can read the refusal."""
        if protocol != m.PROTOCOL:
            return m.encode((None, OTHER_VERSION))
        await self._started_or_failed.wait()
        return m.encode((self._info, self._failure))

    @ray.method(max_task_retries=-1)  # as in `HostActor`
    async def deliver(self, sender_id: str, number: int, data: bytes) -> None:
        self._transport.receive(sender_id, number, data)

    async def post(self, client: str, number: int, batch: list[bytes], push_to: Endpoint | None) -> None:
        """From a client. It opens the client's mailbox."""
        if client not in self._expired:
            if client not in self._mailboxes:
                can_push = push_to and self._transport.reaches_socket(push_to)
                self._mailboxes[client] = Mailbox(push_to if can_push else None)
            for data in itertools.chain(*self._mailboxes[client].posts.accept(number, batch)):
                if self._scheduler:
                    self._transport.send(self._scheduler, data)
                else:
                    self._pending.append((client, data))

    async def fetch(self, client: str, num_received: int) -> bytes:
        events: list[m.Event] = []
        if mailbox := self._mailboxes.get(client):
            events = [] if self._failure else await mailbox.fetch(num_received)
        elif not self._failure:
            return m.encode(([], m.LEASE_EXPIRED))
        return m.encode((events, self._failure))

    async def stop(self) -> None:
        self._fail(Failure("service", "the service was stopped"))
        await asyncio.sleep(0.01)  # so that pending fetches return that failure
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
                self._info = self._plan.info(message, self._transport.endpoint.node)
                self._started_or_failed.set()
            case m.Lost():
                self._supervisor.report(message)
            case m.ScaleUpRequest():
                self._supervisor.add_scorer()
            case m.Drained(address):
                self._supervisor.retire(address)

    def _tell_client(self, client: str, events: list[m.Event], data: bytes) -> None:
        if mailbox := self._mailboxes.get(client):
            if mailbox.push_to:
                self._transport.send(mailbox.push_to, data)
            else:
                mailbox.put(events)

    def _interrupt(self, clients: Iterable[str], failure: Failure) -> None:
        for client in clients:
            message = m.ToClient(client, [m.Interrupted(failure)])
            self._tell_client(client, message.events, m.encode(m.Envelope(m.FRONT, 0, client, message)))

    def _tell_scheduler(self, sender: str, message: m.Message) -> None:
        if self._scheduler:
            self._transport.send(self._scheduler, m.encode(m.Envelope(sender, 0, m.SCHEDULER, message)))

    def _on_scheduler(self, scheduler: Endpoint) -> None:
        self._scheduler = scheduler
        for client, data in self._pending:
            if client in self._mailboxes:
                self._transport.send(scheduler, data)
        self._pending.clear()

    def _on_lost(self, lost: m.Lost) -> None:
        if not self._info:
            self._fail(lost.failure)
        elif lost.address != m.SCHEDULER:
            self._tell_scheduler(m.FRONT, lost)
        elif self._scheduler:
            self._transport.drop(self._scheduler)
            self._scheduler, self._scheduler_lost_at = None, time.monotonic()
            self._interrupt(self._mailboxes, m.SCHEDULER_LOST)

    def _fail(self, failure: Failure) -> None:
        if not self._failure:
            self._failure = failure
            self._started_or_failed.set()
            for mailbox in self._mailboxes.values():
                mailbox.put([])

    async def _check_timeouts(self) -> None:
        timeout = self._plan.config.recovery_timeout
        while True:
            await asyncio.sleep(1)
            self._expire_leases()
            if self._pending and time.monotonic() > self._scheduler_lost_at + timeout:
                failure = Failure("service", f"there has been no scheduler for {timeout:g} s")
                self._interrupt({client for client, _ in self._pending}, failure)
                self._pending.clear()

    def _expire_leases(self) -> None:
        for client, mailbox in list(self._mailboxes.items()):
            if time.monotonic() > mailbox.last_heard + LEASE_SECONDS:
                del self._mailboxes[client]
                self._expired[client] = None
                if mailbox.push_to and all(other.push_to != mailbox.push_to for other in self._mailboxes.values()):
                    self._transport.drop(mailbox.push_to)
                self._tell_scheduler(client, m.Cancel(None))

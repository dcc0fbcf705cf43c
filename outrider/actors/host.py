"""Runs roles on one thread, whether in the caller's process or in a Ray actor."""

import functools
import gc
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
import threadpoolctl

from outrider.actors.sampler import Sampler
from outrider.errors import Failure, OutriderError
from outrider.protocol import messages as m

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
NO_SCHEDULER = -1  # in place of an incarnation, and lower than any


class Role(Protocol):
    """Built from its spec and a `Send`."""

    def handle(self, envelope: m.Envelope) -> None: ...

    def close(self) -> None: ...


class RoleSpec(msgspec.Struct, frozen=True):
    address: str
    spec: Any
    device: str = "cpu"


def _create_role(role: RoleSpec, send: m.Send) -> Role:
    """Imported on demand, so that each process loads only what its own roles need."""
    if role.address == m.SCHEDULER:
        from outrider.sched.scheduler import Scheduler

        return Scheduler(role.spec, send)
    if role.address.startswith("proposer"):
        from outrider.actors.proposer import Proposer

        return Proposer(role.spec, send)
    if role.address.startswith("scorer"):
        from outrider.actors.scorer import Scorer

        return Scorer(role.spec, send)
    return Sampler(send)


class Host:
    """Messages for roles elsewhere go to `forward`. Those from one host arrive in the order sent."""

    def __init__(
        self, roles: list[RoleSpec], incarnation: int, node: str, forward: Callable[[str, bytes], None]
    ) -> None:
        self._specs = {role.address: role for role in roles}
        self._incarnation = incarnation
        self._node = node
        self._forward = forward
        self._roles: dict[str, Role] = {}
        self._inbox: queue.SimpleQueue[bytes | Callable[[], None] | None] = queue.SimpleQueue()
        self._scheduler_incarnation = NO_SCHEDULER
        self.loaded = threading.Event()
        self.num_iterations = 0  # of the loop; it rises even while idle, unless the thread is stuck
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="outrider-host", daemon=True)

    def start(self) -> None:
        """Builds the roles. Messages that came earlier have waited for them."""
        self._thread.start()

    def deliver(self, data: bytes) -> None:
        self._inbox.put(data)

    def call_in_order(self, action: Callable[[], None]) -> None:
        """On the roles' thread, after the messages that have come so far and before any others."""
        self._inbox.put(action)

    def follow_scheduler(self, scheduler_incarnation: int) -> None:
        """From now on only this scheduler is listened to. Call it through `call_in_order`, or before `start`."""
        if scheduler_incarnation > self._scheduler_incarnation and m.SCHEDULER not in self._specs:
            self._scheduler_incarnation = scheduler_incarnation
            for address, role in list(self._roles.items()):
                reset = m.Envelope(m.SCHEDULER, scheduler_incarnation, address, m.Reset())
                if self._guarded(address, role.handle, reset):
                    self._announce(address)

    def stop(self) -> None:
        """Returns once the current message is handled and the roles are closed."""
        self._is_stopping = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            for address in self._specs:
                self._lose(address, error)
        while self._roles:
            self._close(self._roles.popitem()[1])
        gc.collect()  # a model's modules refer to each other, and hold gigabytes

    def _serve(self) -> None:
        # The scorer goes first: a model that cannot load is then the error that the user sees.
        for address in sorted(self._specs, key=lambda address: not address.startswith("scorer")):
            if self._is_stopping or not self._guarded(address, self._start, address):
                break
        # For this thread alone. After a small operation, torch's threads would spin on the kernels' cores.
        threadpoolctl.threadpool_limits(1, "openmp")
        self.loaded.set()
        while not self._is_stopping:
            self.num_iterations += 1
            try:
                data = self._inbox.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                if m.SCHEDULER in self._roles:
                    self._send(m.SCHEDULER, m.SCHEDULER, m.Tick())
                continue
            if callable(data):
                data()
            elif data:
                self._dispatch(data)

    def _dispatch(self, data: bytes) -> None:
        try:
            envelope = m.decode_envelope(data)
        except msgspec.DecodeError as error:  # one sender's fault must not stop the rest
            logger.error("a message was dropped: %s", error)
            return
        is_stale = envelope.sender == m.SCHEDULER and envelope.incarnation < self._scheduler_incarnation
        if envelope.to in self._roles and not is_stale:
            self._guarded(envelope.to, self._roles[envelope.to].handle, envelope)

    def _start(self, address: str) -> None:
        self._roles[address] = _create_role(self._specs[address], functools.partial(self._send, address))
        self._announce(address)

    def _announce(self, address: str) -> None:
        self._send(address, m.SCHEDULER, m.Started(m.ActorInfo(self._node, self._specs[address].device, os.getpid())))

    def _guarded(self, address: str, action: Callable[[Any], None], argument: Any) -> bool:
        """A role that raises can no longer be trusted, so it is reported lost."""
        try:
            action(argument)
        except Exception as error:
            self._lose(address, error)
            return False
        return True

    def _lose(self, address: str, error: BaseException) -> None:
        if not isinstance(error, OutriderError):
            logger.error("the %s failed", address, exc_info=error)
        if role := self._roles.pop(address, None):
            self._close(role)
        self._send(address, m.FRONT, m.Lost(address, self._incarnation, Failure.of(error)))

    @staticmethod
    def _close(role: Role) -> None:
        try:
            role.close()
        except Exception:
            logger.exception("a role could not be closed")

    def _send(self, sender: str, to: str, message: m.Message) -> None:
        data = m.encode(m.Envelope(sender, self._incarnation, to, message))
        if to in self._specs:
            self._inbox.put(data)
        else:
            self._forward(to, data)

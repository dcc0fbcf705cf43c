"""A client's connection to a service on Ray. It uses plain calls alone, since `ray://` has no generators."""

import atexit
import contextlib
import functools
import logging
import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import msgspec
import ray

from outrider.actors.transport import Transport, this_node
from outrider.client.connection import OTHER_VERSION, Connect, ServiceInfo
from outrider.client.router import ResponseRouter
from outrider.cluster.front import Front
from outrider.cluster.mailboxes import LEASE_SECONDS, POLL_SECONDS
from outrider.cluster.placement import live_nodes
from outrider.cluster.plan import make_plan
from outrider.cluster.ray_session import session
from outrider.config import Config
from outrider.errors import ConfigError, Failure, ServiceError
from outrider.protocol import messages as m

logger = logging.getLogger(__name__)

NAMESPACE = "outrider"

_decode_description = msgspec.msgpack.Decoder(tuple[ServiceInfo | None, Failure | None]).decode
_decode_fetched = msgspec.msgpack.Decoder(tuple[list[m.Event], Failure | None]).decode
_open_connections: "weakref.WeakSet[RemoteConnection]" = weakref.WeakSet()


def launch(config: Config, router: ResponseRouter) -> "RemoteConnection":
    """A named service outlives this process. Any other ends with its connection."""
    # Planning comes first where it can, so that a bad config starts no Ray.
    plan = None if config.name or session.will_join(config.address) else make_plan(config)
    with _using_ray(config.address, needs_cluster=config.name is not None) as undo:
        plan = plan or make_plan(config, live_nodes())
        options = {"name": config.name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
        is_new = config.name is None or _find(config.name) is None
        front = Front.options(**options if config.name else {}).remote(plan)  # type: ignore[attr-defined]
        if is_new:
            undo.callback(_stop, front)
        info = _describe(front)
        ours = config.model_dump(mode="json", exclude={"address"})
        if differing := [key for key, value in ours.items() if info.config.get(key) != value]:
            raise ConfigError(f"a service named {config.name!r} is running with another {' and '.join(differing)}")
        if not is_new and info.weights_id != plan.target.checkpoint.weights_id():
            raise ConfigError(
                f"a service named {config.name!r} is running with other weights than {config.model} now has: "
                f"stop it with `outrider stop {config.name}`, or use it as it is with `connect`"
            )
        return RemoteConnection(front, info, router, owns_service=config.name is None)


def attach(name: str, address: str | None, router: ResponseRouter) -> "RemoteConnection":
    with _using_ray(address, needs_cluster=True):
        front = _named(name)
        return RemoteConnection(front, _describe(front), router)


def stop(name: str, address: str | None) -> None:
    with _using_ray(address, needs_cluster=True):
        _stop(_named(name))
    session.release()


def list_names(address: str | None) -> list[str]:
    with _using_ray(address, needs_cluster=True):
        actors: Any = ray.util.list_named_actors(all_namespaces=True)
    session.release()
    return sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)


def _reattach(front: Any, protocol: str, info: ServiceInfo, router: ResponseRouter) -> "RemoteConnection":
    if protocol != m.PROTOCOL:
        raise OTHER_VERSION.to_error()
    with _using_ray(None, needs_cluster=not ray.is_initialized()):
        return RemoteConnection(front, info, router)


@contextlib.contextmanager
def _using_ray(address: str | None, needs_cluster: bool = False) -> Iterator[contextlib.ExitStack]:
    """Acquires the Ray session, and gives it back only if the block fails."""
    session.acquire(address or ("auto" if needs_cluster else None))
    with contextlib.ExitStack() as undo:
        undo.callback(session.release)
        yield undo
        undo.pop_all()


def _find(name: str) -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name, NAMESPACE)


def _named(name: str) -> Any:
    if front := _find(name):
        return front
    raise ServiceError(f"no service named {name!r} is running on this Ray cluster")


def _describe(front: Any) -> ServiceInfo:
    try:
        info, failure = _decode_description(ray.get(front.describe.remote(m.PROTOCOL)))
    except (TypeError, msgspec.ValidationError):  # the call or its answer has another shape there
        raise OTHER_VERSION.to_error() from None
    except ray.exceptions.RayError as error:
        raise ServiceError(f"the service did not start: {error}") from None
    if failure:
        raise failure.to_error()
    assert info
    return info


def _stop(front: Any) -> None:
    if ray.is_initialized():  # or else the calls below would start a Ray of their own
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(front.stop.remote(), timeout=10)
        ray.kill(front)


class RemoteConnection:
    """One thread posts messages and, while the client waits for anything, fetches its events."""

    def __init__(self, front: Any, info: ServiceInfo, router: ResponseRouter, owns_service: bool = False) -> None:
        self.info = info
        self._front = front  # a handle to the `Front` actor
        self._router = router
        self._owns_service = owns_service
        self._max_silence = max(LEASE_SECONDS, info.config["recovery_timeout"])
        self._inbox: queue.SimpleQueue[m.Message | Callable[[], None] | None] = queue.SimpleQueue()
        self._mailbox: _Mailbox | None = None
        self._transport = Transport(self._on_pushed) if this_node() == info.front_node else None
        self._thread = threading.Thread(target=self._run, name="outrider-client", daemon=True)
        self._thread.start()
        _open_connections.add(self)

    def send(self, message: m.Message) -> None:
        self._inbox.put(message)

    def close(self) -> None:
        if self not in _open_connections:
            return
        _open_connections.discard(self)
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        if self._transport:
            threading.Thread(target=self._transport.close, daemon=True).start()  # this may be its listening thread
        if self._owns_service:
            _stop(self._front)
        session.release()

    def reconnector(self) -> Connect:
        return functools.partial(_reattach, self._front, m.PROTOCOL, self.info)

    def _run(self) -> None:
        while True:
            items = []
            with contextlib.suppress(queue.Empty):
                items.append(self._inbox.get(timeout=1))
                while True:
                    items.append(self._inbox.get_nowait())
            try:
                self._post_and_fetch(items)
            except Exception as error:
                self._mailbox = None
                logger.warning("the service is gone: %s", error)  # Ray's text names nodes, so it stays out of replies
                self._router.on_failure(Failure("service", "the service is gone"))
            if None in items:
                return

    def _post_and_fetch(self, items: list[Any]) -> None:
        if not ray.is_initialized():  # or else a call would start a Ray of its own
            raise ServiceError("Ray was shut down")
        for item in filter(callable, items):
            item()
        if messages := [item for item in items if isinstance(item, m.Message)]:
            self._post(messages)
        mailbox = self._mailbox
        if mailbox and self._router.is_waiting() and mailbox.count_silence() > self._max_silence:
            raise ServiceError(f"its front actor has not answered for {self._max_silence:g} s")
        if mailbox and mailbox.is_open and not mailbox.is_fetching and self._router.is_waiting():
            mailbox.is_fetching = True
            self._when_done(self._front.fetch.remote(mailbox.client, mailbox.num_received), mailbox, self._on_fetched)

    def _post(self, messages: list[Any]) -> None:
        if self._mailbox is None or self._mailbox.has_expired():
            self._mailbox = _Mailbox()
        mailbox = self._mailbox
        batch = [m.encode(m.Envelope(mailbox.client, 0, m.SCHEDULER, message)) for message in messages]
        push_to = self._transport and self._transport.endpoint
        posted = self._front.post.remote(mailbox.client, mailbox.num_posted, batch, push_to)
        self._when_done(posted, mailbox, self._on_posted)
        mailbox.num_posted += 1

    def _when_done(self, reference: Any, mailbox: "_Mailbox", action: Callable[["_Mailbox", Any], None]) -> None:
        """Has this connection's thread take the call's result, unless the mailbox is replaced first."""

        def take(future: Future[Any]) -> None:
            if mailbox is self._mailbox:
                mailbox.silence = 0.0
                action(mailbox, future.result())

        reference.future().add_done_callback(lambda future: self._inbox.put(functools.partial(take, future)))

    def _on_pushed(self, data: bytes) -> None:
        message = m.decode_envelope(data).message
        assert isinstance(message, m.ToClient)
        self._router.on_events(message.events)

    def _on_posted(self, mailbox: "_Mailbox", _result: None) -> None:
        mailbox.is_open, mailbox.last_used = True, time.monotonic()

    def _on_fetched(self, mailbox: "_Mailbox", data: bytes) -> None:
        events, failure = _decode_fetched(data)
        mailbox.is_fetching, mailbox.last_used = False, time.monotonic()
        mailbox.num_received += len(events)
        self._router.on_events(events)
        if failure:
            self._mailbox = None
            self._router.on_failure(failure)


class _Mailbox:
    """The client's view of its mailbox at the front."""

    def __init__(self) -> None:
        self.client = uuid.uuid4().hex
        self.num_posted = self.num_received = 0
        self.is_open = self.is_fetching = False
        self.last_used = self._last_counted = time.monotonic()
        self.silence = 0.0

    def count_silence(self) -> float:
        """Seconds since the front last answered, less any pause of this process."""
        before, self._last_counted = self._last_counted, time.monotonic()
        self.silence += min(self._last_counted - before, POLL_SECONDS)
        return self.silence

    def has_expired(self) -> bool:
        """An idle client lets its lease expire, and opens a new mailbox for its next message."""
        return self.is_open and not self.is_fetching and time.monotonic() > self.last_used + LEASE_SECONDS / 3


@atexit.register  # after Ray's own handler, so it runs before that
def _close_all() -> None:
    for connection in list(_open_connections):
        connection.close()

"""Carries messages between Ray actors: once each, and in the order that each sender sent them.

A forward pass leaves the CPU's caches cold, and a Ray call then takes over a millisecond, five times a step.
So actors on one node use a Unix socket, which only their user can reach. Between nodes, they use Ray calls.
"""

import contextlib
import itertools
import os
import shutil
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
import zmq

from outrider.actors import ray_private


@dataclass(frozen=True)
class Endpoint:
    actor: Any  # its method `deliver` calls its `Transport.receive`; None if it listens only on its own node
    node: str
    socket: str


class Sequencer[Item]:
    """Restores the order of one sender's calls, since an actor may run them in any, and drops those that repeat."""

    def __init__(self) -> None:
        self._next = 0
        self._early: dict[int, Item] = {}

    def accept(self, number: int, item: Item) -> list[Item]:
        """Returns the items that are now in order."""
        if number >= self._next:
            self._early[number] = item
        ready = []
        while self._next in self._early:
            ready.append(self._early.pop(self._next))
            self._next += 1
        return ready


class _RayCallSender:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._id = uuid.uuid4().hex
        self._numbers = itertools.count()

    def send(self, data: bytes) -> None:
        self._actor.deliver.remote(self._id, next(self._numbers), data)


def this_node() -> str | None:
    """None for a `ray://` client, which is on no node."""
    return None if ray.util.client.ray.is_connected() else ray.get_runtime_context().get_node_id()


class Transport:
    """One process's inbox and its senders. `on_message` is called on any thread."""

    def __init__(self, on_message: Callable[[bytes], object], actor: Any = None) -> None:
        self._on_message = on_message
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._sequencers: dict[str, Sequencer[bytes]] = defaultdict(Sequencer)
        self._senders: dict[str, zmq.Socket | _RayCallSender] = {}  # by the receiver's socket
        self._zmq = zmq.Context()
        self._zmq.sndhwm = self._zmq.rcvhwm = 0  # no limit, so that a frozen receiver never blocks a sender
        # Beside Ray's own sockets, whose paths are known to be short enough, and which go when the node does.
        self._folder = tempfile.mkdtemp(prefix="", dir=ray_private.sockets_folder())
        self.endpoint = Endpoint(actor, ray.get_runtime_context().get_node_id(), f"ipc://{self._folder}/s")
        inbox = self._zmq.socket(zmq.PULL)
        inbox.bind(self.endpoint.socket)
        threading.Thread(target=self._listen, args=[inbox], name="outrider-transport", daemon=True).start()

    def reaches_socket(self, to: Endpoint) -> bool:
        """ZeroMQ would retry for ever, and in silence, a socket that belongs to another user."""
        return to.node == self.endpoint.node and os.access(to.socket.removeprefix("ipc://"), os.W_OK)

    def send(self, to: Endpoint, data: bytes) -> None:
        with self._sending:
            if to.socket not in self._senders:
                self._senders[to.socket] = self._open(to)
            self._senders[to.socket].send(data)

    def drop(self, to: Endpoint) -> None:
        """Forgets a receiver, and what it has not yet taken."""
        with self._sending:
            if isinstance(sender := self._senders.pop(to.socket, None), zmq.Socket):
                sender.close(linger=0)

    def close(self) -> None:
        """Only for a transport that has sent nothing."""
        self._zmq.term()
        shutil.rmtree(self._folder, ignore_errors=True)

    def receive(self, sender_id: str, number: int, data: bytes) -> None:
        with self._receiving:
            for ready in self._sequencers[sender_id].accept(number, data):
                self._on_message(ready)

    def _open(self, to: Endpoint) -> zmq.Socket | _RayCallSender:
        if to.node != self.endpoint.node:
            return _RayCallSender(to.actor)
        socket = self._zmq.socket(zmq.PUSH)
        socket.connect(to.socket)
        return socket

    def _listen(self, inbox: zmq.Socket) -> None:
        with contextlib.suppress(zmq.ContextTerminated), inbox:
            while True:
                self._on_message(inbox.recv())

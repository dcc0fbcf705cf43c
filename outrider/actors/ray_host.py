"""A host inside a Ray actor."""

import functools
import time

import ray

from outrider.actors.host import Host, RoleSpec
from outrider.actors.transport import Endpoint, Transport
from outrider.protocol.messages import PROTOCOL


@ray.remote(num_cpus=0, max_task_retries=5, max_concurrency=8, enable_task_events=False)
class HostActor:
    def __init__(self, roles: list[RoleSpec], incarnation: int) -> None:
        self._peers: dict[str, Endpoint] = {}
        self._transport = Transport(lambda data: self._host.deliver(data), ray.get_runtime_context().current_actor)
        self._host = Host(roles, incarnation, self._transport.endpoint.node, self._forward)

    def endpoint(self, protocol: str) -> Endpoint | None:
        """None if this node has another version of Outrider."""
        return self._transport.endpoint if protocol == PROTOCOL else None

    def start(self, peers: dict[str, Endpoint], scheduler_incarnation: int) -> None:
        self._update_peers(peers, scheduler_incarnation)
        self._host.start()

    def update_peers(self, peers: dict[str, Endpoint], scheduler_incarnation: int) -> None:
        """In order with the messages, so that none which was meant for an old peer reaches its replacement."""
        self._host.call_in_order(functools.partial(self._update_peers, peers, scheduler_incarnation))

    @ray.method(max_task_retries=-1)  # a dropped message would hold back all later ones
    def deliver(self, sender_id: str, number: int, data: bytes) -> None:
        self._transport.receive(sender_id, number, data)

    @ray.method(max_task_retries=0)
    def heartbeat(self, seconds: float) -> int | None:
        """Answers after `seconds` with the host's loop count, or with None while the roles load.

        A pending call fails as soon as its actor dies, at less cost than frequent pings. It has a thread of its own,
        so it answers during a long forward pass too.
        """
        if self._host.loaded.is_set():
            time.sleep(seconds)
        elif not self._host.loaded.wait(seconds):
            return None
        return self._host.num_iterations

    def _update_peers(self, peers: dict[str, Endpoint], scheduler_incarnation: int) -> None:
        old, self._peers = self._peers, peers
        for address, endpoint in old.items():
            if address not in peers or peers[address].socket != endpoint.socket:
                self._transport.drop(endpoint)
        self._host.follow_scheduler(scheduler_incarnation)

    def _forward(self, to: str, data: bytes) -> None:
        if peer := self._peers.get(to):
            self._transport.send(peer, data)

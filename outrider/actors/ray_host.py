"""A host inside a Ray actor."""

import itertools
import uuid
from typing import Any

import ray

from outrider.actors.host import Host, RoleSpec
from outrider.sched import messages as m


# A retried call may arrive twice, which step ids and sequence numbers make harmless.
@ray.remote(num_cpus=0, max_task_retries=5, enable_task_events=False)
class HostActor:
    def __init__(self) -> None:
        self._link = uuid.uuid4().hex
        self._sequence = itertools.count()
        self._early: list[bytes] = []
        self._host: Host | None = None

    def start(self, roles: list[RoleSpec], incarnation: int, peers: dict[str, Any]) -> None:
        self._peers = peers
        self._host = Host(roles, incarnation, ray.get_runtime_context().get_node_id(), self._forward)
        for data in self._early:
            self._host.deliver(data)

    def deliver(self, data: bytes) -> None:
        if self._host:
            self._host.deliver(data)
        else:  # a peer started first
            self._early.append(data)

    def ping(self) -> None:
        pass

    def _forward(self, to: str, data: bytes) -> None:
        if to == m.FRONT:
            self._peers[to].deliver.remote(self._link, next(self._sequence), [data])
        else:
            self._peers[to].deliver.remote(data)

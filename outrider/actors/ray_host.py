"""A host inside a Ray actor."""

import time

import ray

from outrider.actors.host import Host, RoleSpec
from outrider.actors.links import Endpoint, Links


@ray.remote(num_cpus=0, max_task_retries=5, max_concurrency=8, enable_task_events=False)
class HostActor:
    def __init__(self, roles: list[RoleSpec], incarnation: int) -> None:
        self._peers: dict[str, Endpoint] = {}
        self._links = Links(lambda data: self._host.deliver(data), ray.get_runtime_context().current_actor)
        self._host = Host(
            roles, incarnation, self._links.endpoint.node, lambda to, data: self._links.send(self._peers[to], data)
        )

    def endpoint(self) -> Endpoint:
        return self._links.endpoint

    def start(self, peers: dict[str, Endpoint]) -> None:
        self._peers = peers
        self._host.start()

    def deliver(self, link: str, number: int, batch: list[bytes]) -> None:
        self._links.receive(link, number, batch)

    @ray.method(max_task_retries=0)
    def wait(self, seconds: float) -> None:
        """A pending call fails as soon as its actor dies, at less cost than frequent pings."""
        time.sleep(seconds)

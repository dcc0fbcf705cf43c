"""What a client needs of a service, wherever that runs."""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from outrider.client.router import ResponseRouter
from outrider.errors import Failure
from outrider.model_info import ModelInfo
from outrider.protocol import messages as m

OTHER_VERSION = Failure("config", "the service runs another version of Outrider: use that one, or restart the service")


class ServiceInfo(msgspec.Struct, frozen=True):
    model_info: ModelInfo
    model_name: str
    fingerprint: str  # of the model and the options that decide its replies
    weights_id: str
    numeric_class: str
    max_draft_size: int
    accepts_by_ratio: bool
    config: dict[str, Any]
    front_node: str | None = None


class Connection(Protocol):
    """`cluster.remote.RemoteConnection` or `cluster.local.LocalConnection`."""

    info: ServiceInfo

    def send(self, message: m.Message) -> None:
        """To the scheduler, in order and without waiting. Safe from any thread, and from a finalizer."""

    def close(self) -> None: ...

    def reconnector(self) -> "Connect":
        """A picklable way for another process to connect to the same service."""


Connect = Callable[[ResponseRouter], Connection]

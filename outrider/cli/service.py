"""The service that a command works on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.config import Config

if TYPE_CHECKING:
    from outrider.client.handle import Handle


@dataclass(frozen=True)
class Service:
    """One to start from a config or, without a config, one that is running under a name."""

    config: Config | None
    name: str | None
    address: str | None

    def open(self) -> "Handle":
        from outrider.llm import LLM, connect

        if self.config:
            return LLM(self.config)
        assert self.name
        return connect(self.name, self.address)

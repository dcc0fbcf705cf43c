"""The two ways to get a handle: start a service, or connect to a running one."""

import functools
from pathlib import Path
from typing import Any

from outrider.client.handle import Handle
from outrider.cluster.local import LocalConnection
from outrider.cluster.plan import make_plan
from outrider.config import Config


class LLM(Handle):
    """Starts a service for `model`: a hub name, a folder, or a whole `Config`. Options are `Config`'s fields."""

    def __init__(self, model: str | Path | Config, **options: Any) -> None:
        given = model.model_dump(exclude_unset=True) if isinstance(model, Config) else {"model": model}
        config = Config.of(**given | options)
        if config.placement == "local":
            super().__init__(functools.partial(LocalConnection, make_plan(config)))
        else:
            from outrider.cluster import remote

            super().__init__(functools.partial(remote.launch, config))


def connect(name: str, address: str | None = "auto") -> Handle:
    """A handle to the service with this name on a Ray cluster. Closing it leaves the service running."""
    from outrider.cluster import remote

    return Handle(functools.partial(remote.attach, name, address))

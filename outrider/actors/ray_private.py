"""Every use of Ray's private modules, which any release may move. `tests/actors/test_ray_private.py` tries each."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray._private import ray_constants, services, worker
from ray._raylet import AuthenticationTokenLoader


def sockets_folder() -> Path:
    return Path(worker.global_worker.node.raylet_socket_name).parent


def forget_auth_token() -> None:
    AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def starting_on_loopback(home: Path) -> Iterator[None]:
    """A Ray that starts meanwhile listens on 127.0.0.1, and its processes, but not this one, have this home."""
    start_process = services.start_ray_process

    def start_at_home(*arguments: Any, env_updates: dict[str, str] | None = None, **options: Any) -> Any:
        return start_process(*arguments, env_updates=(env_updates or {}) | {"HOME": str(home)}, **options)

    with contextlib.ExitStack() as undo:
        for module, name, value in [
            (services, "start_ray_process", start_at_home),
            # Ray reads these switches when it is imported. With the first, it replaces 127.0.0.1 by an outside address.
            # With the second, under `uv run` it uploads the working directory and starts each worker through uv.
            (ray_constants, "ENABLE_RAY_CLUSTER", False),
            (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ]:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield

"""A Ray of this process's own, which addresses nothing outside this machine."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ray
from huggingface_hub import constants as hub

from outrider.actors import ray_private
from outrider.devices import FAMILIES
from outrider.errors import ConfigError

_OBJECT_STORE_BYTES = 512 << 20
_MAX_PARENT_BYTES = 20  # Ray puts its sockets far down in the folder, and a socket's path has at most 107 bytes
_MIN_FREE_BYTES = 16 << 20
_LOCK_NAME = "outrider.lock"


@contextlib.contextmanager
def private_home() -> Iterator[Path]:
    """A temporary folder for Ray's home, sockets and logs."""
    parent = _temporary_parent()
    _remove_abandoned_homes(parent)
    with tempfile.TemporaryDirectory(prefix="outrider", dir=parent, ignore_cleanup_errors=True) as name:
        home = Path(name)
        with (home / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (home / "lock").rename(home / _LOCK_NAME)  # so that nobody ever finds it unlocked
            yield home


def start(home: Path) -> None:
    environment, cards = private_environment(home), {}
    for family in FAMILIES.values():
        environment |= family.ray_environment()
        if not family.is_known_to_ray and (count := family.count_cards()):
            cards[family.resource] = count
    del environment["HOME"]  # other threads of this process still need theirs
    with _setting(environment), ray_private.starting_on_loopback(home):
        ray.init(
            "local",
            resources=cards,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
            _temp_dir=str(home),
        )


def private_environment(home: Path) -> dict[str, str]:
    """For Ray processes that address nothing outside this machine and write nothing into the user's home."""
    # Without this file, Ray's head node asks the cloud metadata addresses which provider it is on.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / "auth_token").write_text(secrets.token_hex(32))
    return {
        "RAY_AUTH_TOKEN_PATH": str(home / "auth_token"),
        "HOME": str(home),
        "HF_HOME": hub.HF_HOME,
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # `ray start` would otherwise report that the statistics are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GRPC_ENABLE_FORK_SUPPORT": "0",  # its fork handlers sometimes crash Ray Client's server
        "RAY_worker_niceness": "0",  # at Ray's 15, any busy program would starve the scorer
        # A forward pass waits for its slowest thread, so any background work of Ray's delays it.
        "RAY_enable_metrics_collection": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "600000",
    }


@contextlib.contextmanager
def _setting(environment: dict[str, str]) -> Iterator[None]:
    """Afterwards it restores these variables, and the one that `ray.init` sets, and no others."""
    before = {name: os.environ.get(name) for name in [*environment, "RAY_AUTH_MODE"]}
    os.environ.update(environment)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _temporary_parent() -> str:
    candidates = [tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"]
    for folder in candidates:
        is_usable = len(os.fsencode(folder)) <= _MAX_PARENT_BYTES and os.access(folder, os.W_OK | os.X_OK)
        if is_usable and shutil.disk_usage(folder).free >= _MIN_FREE_BYTES:
            return folder
    raise ConfigError(
        f"Ray needs a writable temporary folder with a path of at most {_MAX_PARENT_BYTES} bytes and "
        f"{_MIN_FREE_BYTES >> 20} MiB free, and none of {', '.join(candidates)} is one: set TMPDIR"
    )


def _remove_abandoned_homes(parent: str) -> None:
    """Those that this user's killed processes left behind. Their locks were released when they died."""
    for path in Path(parent).glob(f"outrider*/{_LOCK_NAME}"):
        with contextlib.suppress(OSError):
            if path.parent.lstat().st_uid == os.getuid():
                with path.open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path.parent)

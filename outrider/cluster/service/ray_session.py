"""This process's link to Ray: the caller's own, one to a cluster, or a private Ray on loopback."""

import atexit
import logging
import os
import secrets
import site
import tempfile
import threading
from pathlib import Path
from unittest import mock

import ray
import tenacity
from huggingface_hub import constants as hub
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader

from outrider.devices import FAMILIES
from outrider.errors import ConfigError

_OBJECT_STORE_BYTES = 512 << 20


class _Session:
    """Counts its users. A link that we opened is closed with the last one, and the caller's is left alone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._num_users = 0
        self._is_ours = False
        self._address: str | None = None
        self._private_home: tempfile.TemporaryDirectory[str] | None = None

    @property
    def is_private(self) -> bool:
        return self._private_home is not None

    def will_join(self, address: str | None) -> bool:
        """Whether `acquire` leads to a Ray that is not our private one."""
        if ray.is_initialized():
            return not self.is_private
        return (address or os.environ.get("RAY_ADDRESS") or "local") != "local"

    def acquire(self, address: str | None) -> None:
        with self._lock:
            if not ray.is_initialized():
                self._open(address or os.environ.get("RAY_ADDRESS"))
            elif self._is_ours and address and (self.is_private or address not in ("auto", self._address)):
                raise ConfigError(f"cannot join {address}: this process has open handles on another Ray")
            self._num_users += 1

    def release(self) -> None:
        with self._lock:
            self._num_users -= 1
            if self._num_users == 0:
                self.close()

    def close(self) -> None:
        with self._lock:
            if self._is_ours:
                self._is_ours = False
                ray.shutdown(wait_for_processes=True)
            if self._private_home:
                self._private_home.cleanup()
                self._private_home = None

    def _open(self, address: str | None) -> None:
        AuthenticationTokenLoader.instance().reset_cache()  # it may hold the token of an earlier private Ray
        self._is_ours, self._address = True, address
        try:
            if address and address != "local":
                _join(address)
            else:
                self._start_private()
        except BaseException as error:
            self.close()
            if isinstance(error, ConnectionError | ray.exceptions.AuthenticationError):
                raise ConfigError(f"cannot join the Ray cluster at {address!r}: {error}") from None
            raise

    def _start_private(self) -> None:
        self._private_home = tempfile.TemporaryDirectory(prefix="outrider", ignore_cleanup_errors=True)
        home = Path(self._private_home.name)
        environment, cards = private_environment(home), {}
        for family in FAMILIES.values():
            environment |= family.ray_environment()
            if not family.is_known_to_ray and (count := family.count_cards()):
                cards[family.resource] = count
        # Ray reads this switch when it is imported, and otherwise replaces 127.0.0.1 by an outside address.
        with mock.patch.dict(os.environ, environment), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            ray.init(
                "local",
                resources=cards,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.WARNING,
                _temp_dir=str(home),
            )


# The process that Ray Client's server forks for a new client sometimes crashes in gRPC's fork handlers.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ConnectionAbortedError), stop=tenacity.stop_after_attempt(3), reraise=True
)
def _join(address: str) -> None:
    ray.init(address, logging_level=logging.WARNING)


def private_environment(home: Path) -> dict[str, str]:
    """For Ray processes that address nothing outside this machine and write nothing into the user's home."""
    # Without this file, Ray's head asks the cloud metadata addresses which provider it is on.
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
        "GRPC_ENABLE_FORK_SUPPORT": "0",  # see `_join`
        "RAY_worker_niceness": "0",  # at Ray's 15, any busy program would starve the scorer
        # A pass waits for each of its threads, so Ray's own chores delay it by as long as they take.
        "RAY_enable_metrics_collection": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "600000",
    }


session = _Session()
atexit.register(session.close)

"""This process's connection to Ray: the caller's own, one to a cluster, or a private Ray on loopback."""

import atexit
import contextlib
import logging
import os
import threading

import ray
import tenacity

from outrider.actors import ray_private
from outrider.cluster import private_ray
from outrider.errors import ConfigError


class _Session:
    """Counts its users. A connection that we opened is closed with the last one, and the caller's is left alone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._num_users = 0
        self._is_ours = False
        self._address: str | None = None
        self._cleanup = contextlib.ExitStack()
        self.is_private = False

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
            self._cleanup.close()
            self.is_private = False

    def _open(self, address: str | None) -> None:
        ray_private.forget_auth_token()  # it may hold the token of an earlier private Ray
        self._is_ours, self._address = True, address
        try:
            if address and address != "local":
                _join(address)
            else:
                self.is_private = True
                private_ray.start(self._cleanup.enter_context(private_ray.private_home()))
        except BaseException as error:
            self.close()
            if isinstance(error, ConnectionError | ray.exceptions.AuthenticationError):
                raise ConfigError(f"cannot join the Ray cluster at {address!r}: {error}") from None
            raise


# The process that Ray Client's server forks for a new client sometimes crashes in gRPC's fork handlers.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ConnectionAbortedError), stop=tenacity.stop_after_attempt(3), reraise=True
)
def _join(address: str) -> None:
    ray.init(address, logging_level=logging.WARNING)


session = _Session()
atexit.register(session.close)

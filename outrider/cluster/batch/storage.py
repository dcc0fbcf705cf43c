"""Paths and URLs, through fsspec."""

import logging
from collections.abc import Callable
from typing import TypeVar

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from outrider.errors import OutriderError

T = TypeVar("T")

logger = logging.getLogger("outrider")

_MAX_ATTEMPTS = 8  # about a minute of waiting
_PERMANENT = (OutriderError, FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, ValueError)


class BatchError(OutriderError):
    """A job cannot start or go on. What it has written is kept."""


class Location:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self.fs, self.path = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise BatchError(f"cannot use {url}: {error}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def attempt(self, verb: str, action: Callable[[], T]) -> T:
        """Each store has its own error types, so all are retried but those known to be permanent."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and not isinstance(e, _PERMANENT)),
            stop=tenacity.stop_after_attempt(1 if self.is_local else _MAX_ATTEMPTS),
            wait=tenacity.wait_exponential(multiplier=0.5, max=30),
            before_sleep=tenacity.before_sleep_log(logger, logging.WARNING),
            reraise=True,
        )
        try:
            return retrying(action)
        except OutriderError:
            raise
        except Exception as error:
            raise BatchError(f"cannot {verb} {self.url}: {type(error).__name__}: {error}") from None

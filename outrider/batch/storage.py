"""Paths and URLs, through fsspec."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import aiohttp
import fsspec.core
import tenacity
from fsspec.implementations.local import LocalFileSystem

from outrider.errors import OutriderError

logger = logging.getLogger("outrider")

_MAX_ATTEMPTS = 8  # about a minute of waiting
_PERMANENT = (OutriderError, FileNotFoundError, PermissionError, IsADirectoryError, ValueError)


class BatchError(OutriderError):
    """A job cannot start or go on. What it has written is kept."""


class Location:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self.fs, self.path = fsspec.core.url_to_fs(url)
        except Exception as error:  # some stores connect at once
            raise BatchError(f"cannot use {url}: {error}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def attempt[T](self, verb: str, action: Callable[[], T]) -> T:
        """`action` must not ask fsspec's `exists`, `isfile`, `find` or `walk`, which take any error for absence."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(1 if self.is_local else _MAX_ATTEMPTS),
            wait=tenacity.wait_exponential(multiplier=0.5, max=30),
            before=lambda _: self.fs.invalidate_cache(),
            before_sleep=tenacity.before_sleep_log(logger, logging.WARNING),
            reraise=True,
        )
        with self.reporting(verb):
            return retrying(action)

    @contextlib.contextmanager
    def reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OutriderError:
            raise
        except Exception as error:
            cause = _cause_of(error)
            raise BatchError(f"cannot {verb} {self.url}: {type(cause).__name__}: {cause}") from None


def _cause_of(error: BaseException) -> BaseException:
    """Over HTTP, fsspec calls every failure a missing file."""
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, aiohttp.ClientError | TimeoutError):
        return error.__cause__
    return error


def _is_transient(error: BaseException) -> bool:
    """Each store has its own error types, so all are retried but those known to be permanent."""
    error = _cause_of(error)
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status >= 500 or error.status in (408, 429)
    return isinstance(error, Exception) and not isinstance(error, _PERMANENT)

"""Keeps Numba's machine code on disk. The cache only saves time, so no fault in it stops a kernel from running."""

import functools
import hashlib
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, ccallback, serialize, sigutils

logger = logging.getLogger("outrider")


def cached_jit(function: Callable[..., Any]) -> Any:
    """`numba.njit`, for a function that Python calls. It releases the GIL."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    dispatcher._cache = _cache_for(function)
    return dispatcher


def cached_cfunc(function: Callable[..., Any], signature: Any) -> Any:
    """`numba.cfunc`, which would compile before its cache could be replaced."""
    callback = ccallback.CFunc(function, sigutils.normalize_signature(signature), {}, {"error_model": "numpy"})
    callback._cache = _cache_for(function)
    callback.compile()
    return callback


def _cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _Cache(function)
    except RuntimeError:
        _warn_once("none of Numba's cache folders can be written")
        return caching.NullCache()


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _CheckedFiles(stem, self._impl.locator.get_source_stamp())

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(f"{error.strerror} in {self.cache_path}")


class _CheckedFiles(caching.IndexDataCacheFile):
    """A file for each entry, which starts with its checksum. Numba's own have none, and it would run damaged code."""

    def __init__(self, stem: Path, source_stamp: Any) -> None:
        self._stem = stem
        self._source_stamp = source_stamp

    def load(self, key: Any) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, _, payload = stored.partition(b"\n")
        return pickle.loads(payload) if checksum == self._checksum(key, payload) else None

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps(data)
        with self._open_for_write(self._path(key)) as file:  # renames it into place
            file.write(self._checksum(key, payload) + b"\n" + payload)

    def _path(self, key: Any) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _checksum(self, key: Any, payload: bytes) -> bytes:
        """It covers the source and Numba's version too, so a stale entry is replaced like a damaged one."""
        origin = repr((key, self._source_stamp, numba.__version__)).encode()
        return hashlib.sha256(origin + payload).hexdigest().encode()


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("Kernels will be compiled at every start: %s. NUMBA_CACHE_DIR can name another folder", reason)

"""Triton's cache of compiled kernels, made to survive a folder that is unwritable, full or damaged."""

import functools
import hashlib
import logging
import tempfile
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

logger = logging.getLogger("outrider")


def use_checked_cache() -> None:
    """Unless the user has named a manager of their own."""
    knobs.cache.manager_class = knobs.cache.manager_class or CheckedCache


class CheckedCache(FileCacheManager):
    """Each file has its checksum beside it. Triton needs paths, so what cannot be kept goes to a temporary folder."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._is_users_own = override  # files that the user wrote, without checksums
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._use_temporary_folder()

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) and (self._is_users_own or _is_intact(self._make_path(filename)))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        return group if group and all(map(_is_intact, group.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        data = data if isinstance(data, bytes) else str(data).encode()
        try:
            return self._put_with_checksum(data, filename)
        except OSError:
            self._use_temporary_folder()
            return self._put_with_checksum(data, filename)

    def _put_with_checksum(self, data: bytes, filename: str) -> str:
        super().put(hashlib.sha256(data).digest(), f"{filename}.sha256")
        return super().put(data, filename)

    def _use_temporary_folder(self) -> None:
        self.cache_dir = str(Path(_temporary_folder().name, self.key))
        Path(self.cache_dir).mkdir(exist_ok=True)


def _is_intact(path: str) -> bool:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest() == Path(f"{path}.sha256").read_bytes()
    except OSError:
        return False


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    message = "Kernels will be compiled at every start: %s cannot be written. TRITON_CACHE_DIR can name another folder"
    logger.warning(message, knobs.cache.dir)
    return tempfile.TemporaryDirectory(prefix="outrider-triton-")

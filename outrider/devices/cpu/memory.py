"""Memory for weights, caches and activations."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

from outrider.devices.cpu.kernels.formats import LINE, round_up

_CHUNK_BYTES = 1 << 28
_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def free_bytes() -> int:
    """What the machine has free or, in a cgroup, what is left of the tightest limit."""
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders():
        with contextlib.suppress(OSError, ValueError, KeyError):  # not mounted here, or a limit of "max"
            free = min(free, _room_in(folder))
    return max(free, 0)


def _cgroup_folders() -> Iterator[Path]:
    """This process's memory cgroup and those above it. A container may have its own mounted as the topmost."""
    mount, own = _CGROUP, Path()
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if "memory" in controllers.split(","):  # version 1
                mount, own = _CGROUP / controllers, Path(path.lstrip("/"))
                break
            if not controllers:
                own = Path(path.lstrip("/"))
    return (mount / folder for folder in (own, *own.parents))


def _room_in(folder: Path) -> int:
    """Cached files do not count as used, since the kernel drops them to make room."""
    stat = {name: int(value) for name, value in map(str.split, (folder / "memory.stat").read_text().splitlines())}
    if "hierarchical_memory_limit" in stat:  # version 1
        return stat["hierarchical_memory_limit"] - stat["total_rss"] - stat.get("total_shmem", 0)
    return int((folder / "memory.max").read_text()) - stat["anon"] - stat["shmem"]


def return_freed_memory() -> None:
    """Glibc keeps what loading a model freed, hundreds of megabytes, unless it is told otherwise."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def zero_pages(num_bytes: int) -> np.ndarray:
    """Memory that costs nothing until it is touched, in huge pages where the system has them."""
    pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class Arena:
    """Packs arrays end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)
        self._chunks: list[np.ndarray] = []  # some arrays are known only by their addresses

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        num_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if num_bytes > len(self._rest):
            self._rest = zero_pages(max(num_bytes, _CHUNK_BYTES))
            self._chunks.append(self._rest)
        taken, self._rest = self._rest[:num_bytes], self._rest[round_up(num_bytes, LINE) :]
        return taken.view(dtype).reshape(shape)

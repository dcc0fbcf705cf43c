"""Memory for weights, caches and activations."""

import contextlib
import ctypes
import mmap
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

from outrider.devices.cpu.kernels.formats import LINE, round_up

_CHUNK_BYTES = 1 << 28
_CGROUP = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """What the machine has free or, in a container, what is left of its limit."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return free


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

"""Compiles kernels on first use and keeps them on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from outrider.devices.cpu.kernels.isa import ISA
from outrider.kernel_cache import cached_cfunc

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_FINGERPRINT = f"{ISA.name}_{hashlib.sha256(_SOURCES).hexdigest()[:12]}"

inlined = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
specialized = numba.njit(inline="always")  # inlined before types are found, so that a constant argument stays one


def cached(function: Callable[..., Any], variant: str = "") -> Callable[..., Any]:
    """Numba names a cache after its function and misses edits to other files, so the name carries their hash."""
    function.__qualname__ = f"{function.__name__}{variant}_{_FINGERPRINT}"
    return function


class Kernel:
    """A function of (arguments address, task, number of tasks, scratch address), and its arguments' layout."""

    def __init__(self, function: Callable[[int, int, int, int], None], arguments: np.dtype, variant: str = "") -> None:
        self._variant = variant
        self._function = function
        self.arguments = arguments

    @functools.cached_property
    def native(self) -> Any:
        """A C function, for a program to call by its `address`."""
        binding.initialize_native_asmparser()
        return cached_cfunc(cached(self._function, self._variant), numba.void(*[numba.int64] * 4))


def record(integers: str, floats: str = "") -> np.dtype:
    """A record layout from field names. Addresses are integers, and 0 is a null pointer."""
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)

"""The kernel variant for this CPU.

It follows the features that Numba compiles for, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES force a lesser one.
"""

from dataclasses import dataclass

from numba.core import codegen, config


@dataclass(frozen=True)
class Isa:
    name: str
    needs: tuple[str, ...]
    lanes: int  # float32 values in a register
    max_rows: int  # rows whose sums fit the registers together
    prefetch_bytes: tuple[int, int] = (1024, 8192)  # how far ahead of the weights in use: for each row, and at most
    max_interleaved_tiles: int = 1
    prefetch_locality: int = 2  # as in LLVM: 0 for data that is used once, up to 3


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512vnni")
_AVX512_BF16 = (*_AVX512, "avx512bf16")
VARIANTS = (
    Isa("avx512_bf16", _AVX512_BF16, lanes=16, max_rows=13, prefetch_bytes=(8192,) * 2, prefetch_locality=0),
    Isa("avx512", _AVX512, lanes=16, max_rows=14, prefetch_bytes=(8192,) * 2, prefetch_locality=0),
    Isa("avx2", _AVX2, lanes=8, max_rows=6, max_interleaved_tiles=3),
    Isa("portable", (), lanes=8, max_rows=3),
)

_features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
RUNNABLE = [isa for isa in VARIANTS if all(f"+{feature}" in _features.split(",") for feature in isa.needs)]
ISA = RUNNABLE[0]

HAS_AVX2 = "avx2" in ISA.needs
HAS_INT8_DOT = "avx512vnni" in ISA.needs
HAS_BF16_DOT = "avx512bf16" in ISA.needs
HAS_INT16_DOT = ISA.name == "avx2"  # the others either have a better one, or have not been measured
LANES = ISA.lanes
MAX_ROWS = ISA.max_rows
PANEL = 2 * LANES  # output columns that one tile computes

"""What the kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl

from outrider.devices.cuda.kernel_cache import use_checked_cache

use_checked_cache()


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


IS_INTERPRETED = not isinstance(sigmoid, triton.JITFunction)
IS_ROCM = torch.version.hip is not None
_INTERPRETED = tl.constexpr(IS_INTERPRETED)
INFINITY = tl.constexpr(float("inf"))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    if not all(grid):
        return
    if IS_ROCM:  # two stages fit 64 KB, and one matrix instruction for all tile sizes keeps the order of sums
        options |= {"num_stages": min(2, options.get("num_stages", 2)), "matrix_instr_nonkdim": 16}
    # Whether a product and a sum are fused could differ between two variants of a kernel.
    kernel[grid](*arguments, **options, enable_fp_fusion=False)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 to the nearest value of `dtype`. The interpreter would cut a bfloat16 short instead."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, with `a` widened to the type of `b`, and never in tf32."""
    if _INTERPRETED:  # whose own dot is wrong for bfloat16, and sums in an order that BLAS chooses by shape
        total += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    return total


@triton.jit
def load_sum(first: tl.tensor, mask: tl.tensor, NUM_PARTS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Adds up a product's parts, in order."""
    total = tl.load(first, mask, 0.0)
    for part in tl.static_range(1, NUM_PARTS):
        total += tl.load(first + part * STRIDE, mask, 0.0)
    return total


@triton.jit
def either(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """One of two pointers. Triton 3.6 cannot compile a direct choice between different tensors for AMD."""
    return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)

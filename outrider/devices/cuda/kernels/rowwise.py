"""Norms and activations. They take float32 [rows, parts, width], and give their result in the type asked for."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.devices.cuda.kernels.common import launch, load_sum, narrow, sigmoid, tanh

_BLOCK = 1024


@triton.jit
def _normalize(
    parts: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    CENTERED: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = load_sum(parts + start * NUM_PARTS + columns, inside, NUM_PARTS, WIDTH)
    if residual is not None:
        x = tl.load(residual + start + columns, inside, 0.0) + x * scale
        tl.store(total + start + columns, x, inside)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x, 0) / WIDTH, 0.0)
    x = x / tl.sqrt_rn(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(gain + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    tl.store(out + start + columns, narrow(x, out.dtype.element_ty), inside)


def normalize(
    parts: Tensor,
    gain: Tensor,
    bias: Tensor | None,
    epsilon: float,
    centered: bool,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The norm of `residual + scale * parts`, and that sum. Without a residual, there must be one part."""
    num_rows, num_parts, width = parts.shape
    out, block = parts.new_empty((num_rows, width), dtype=dtype), triton.next_power_of_2(width)
    total = parts[:, 0] if residual is None else torch.empty_like(residual)
    arguments = (parts, residual, gain, bias, total, out, float(scale), float(epsilon), centered, num_parts, width)
    launch(_normalize, (num_rows,), *arguments, block, num_warps=min(16, max(1, block // 256)))
    return out, total


@triton.jit
def _activate(
    parts: tl.tensor,
    out: tl.tensor,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    STRIDE: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    first = parts + row * NUM_PARTS * STRIDE + columns
    x = load_sum(first, inside, NUM_PARTS, STRIDE)
    if NAME == "silu":
        x *= sigmoid(x)
    elif NAME == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif NAME == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
    elif NAME == "relu":
        x = tl.maximum(x, 0.0)
    elif NAME == "tanh":
        x = tanh(x)
    elif NAME == "sigmoid":
        x = sigmoid(x)
    if GATED:
        x *= load_sum(first + WIDTH, inside, NUM_PARTS, STRIDE)
    tl.store(out + row * WIDTH + columns, narrow(x, out.dtype.element_ty), inside)


def activate(parts: Tensor, name: str, dtype: torch.dtype, gated: bool = False) -> Tensor:
    """With `gated`, the second half of a row multiplies the activated first half."""
    num_rows, num_parts, width = parts.shape
    width //= 1 + gated
    out = parts.new_empty((num_rows, width), dtype=dtype)
    launch(_activate, (num_rows, triton.cdiv(width, _BLOCK)), parts, out, name, gated, num_parts, width, _BLOCK)
    return out


def add_up(parts: Tensor) -> Tensor:
    return parts[:, 0] if parts.shape[1] == 1 else activate(parts, "none", torch.float32)

"""Products with a weight matrix.

A few rows must keep every multiprocessor reading, so the inputs are split into parts by the weight's shape alone.
The kernel that reads the result adds the parts in order, which needs neither atomics nor a launch of its own.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.devices.cuda.kernels.common import dot, launch

_OUTPUTS, _FEW_ROWS, _MANY_ROWS = 64, 16, 64  # of a tile
_MIN_PROGRAMS = 256  # about two for each multiprocessor
_MIN_STEPS, _MAX_PARTS = 4, 8


def inputs_per_step(dtype: torch.dtype) -> int:
    """Also how many int8 weights share a scale."""
    return 32 if dtype == torch.float32 else 128


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The weights are the left operand, so the matrix instruction is as tall for one row as for many."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    part = tl.program_id(2)
    NUM_STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP // NUM_PARTS
    has_row, has_output = rows < num_rows, outputs < WIDTH
    total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for index in range(NUM_STEPS):
        step = part * NUM_STEPS + index
        inputs = step * STEP + tl.arange(0, STEP)
        has_input = inputs < DEPTH
        w = tl.load(weight + outputs[:, None] * DEPTH + inputs[None, :], has_output[:, None] & has_input[None, :], 0)
        values = tl.load(x + rows[None, :] * DEPTH + inputs[:, None], has_row[None, :] & has_input[:, None], 0.0)
        if scales is None:
            total = dot(w, values, total)
        else:
            scale = tl.load(scales + step * WIDTH + outputs, has_output, 0.0)
            total += dot(w, values, tl.full((OUTPUTS, ROWS), 0.0, tl.float32)) * scale[:, None]
    if bias is not None:
        total += tl.where(part == 0, tl.load(bias + outputs, has_output, 0.0), 0.0)[:, None]
    places = (rows[None, :] * NUM_PARTS + part) * WIDTH + outputs[:, None]
    tl.store(out + places, total, has_output[:, None] & has_row[None, :])


def multiply(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """Contiguous [rows, inputs] and [outputs, inputs] -> float32 [rows, parts, outputs]. Scales: [steps, outputs]."""
    is_tall = len(x) > _FEW_ROWS and _tiles_agree(x.device, x.dtype, weight.dtype)
    return _multiply_in_tiles(x, weight, scales, bias, _MANY_ROWS if is_tall else _FEW_ROWS)


def _multiply_in_tiles(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, rows: int) -> Tensor:
    (width, depth), step = weight.shape, inputs_per_step(x.dtype)
    num_tiles, num_parts = triton.cdiv(width, _OUTPUTS), _count_parts(width, triton.cdiv(depth, step))
    out = x.new_empty((len(x), num_parts, width), dtype=torch.float32)
    grid = (triton.cdiv(len(x), rows), num_tiles, num_parts)
    sizes = (width, depth, num_parts, rows, _OUTPUTS, step)
    launch(_multiply, grid, x, weight, scales, bias, out, len(x), *sizes, num_stages=4 if rows == _FEW_ROWS else 3)
    return out


def _count_parts(width: int, num_steps: int) -> int:
    choices = [parts for parts in range(2, min(_MAX_PARTS, num_steps // _MIN_STEPS) + 1) if num_steps % parts == 0]
    enough = (parts for parts in (1, *choices) if parts * triton.cdiv(width, _OUTPUTS) >= _MIN_PROGRAMS)
    return next(enough, max(choices, default=1))


@functools.cache
def _tiles_agree(device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype) -> bool:
    """No vendor promises that both tile sizes sum alike. Where they do not, every batch takes the small one."""
    generator, depth = torch.Generator().manual_seed(0), 2 * inputs_per_step(dtype)
    x = torch.randn(_FEW_ROWS, depth, generator=generator).to(device, dtype)
    weight = (20 * torch.randn(_OUTPUTS, depth, generator=generator)).to(weight_dtype).to(device)
    scales = None if weight_dtype.is_floating_point else torch.rand(2, _OUTPUTS, generator=generator).to(device)
    few, many = (_multiply_in_tiles(x, weight, scales, None, rows).cpu() for rows in (_FEW_ROWS, _MANY_ROWS))
    return torch.equal(few, many)

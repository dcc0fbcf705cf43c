"""Matmuls with a weight matrix.

A few rows must keep every multiprocessor reading, so the inputs are split into parts by the weight's shape alone.
The kernel that reads the result adds the parts in order, which needs neither atomics nor a launch of its own.
Many rows fill the card anyway. One program then sums each part from zero and adds them in the same order.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.devices.cuda.kernels.common import dot, launch

_MIN_PROGRAMS = 256  # about two for each multiprocessor
_MIN_STEPS, _MAX_PARTS = 4, 8


class Tile(NamedTuple):
    rows: int
    outputs: int
    step_divisor: int = 1  # of `inputs_per_step`, so that a large tile fits in shared memory
    num_warps: int = 4
    num_stages: int = 3
    adds_parts: bool = False


_SMALL = Tile(rows=16, outputs=64, num_stages=4)
_MEDIUM = Tile(rows=64, outputs=64)
_LARGE = Tile(rows=128, outputs=128, step_divisor=2, num_warps=8, num_stages=4, adds_parts=True)
_MIN_LARGE_ROWS = 257


def inputs_per_step(dtype: torch.dtype) -> int:
    """Also how many int8 weights share a scale."""
    return 32 if dtype == torch.float32 else 128


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PART_DEPTH: tl.constexpr,
    OWN_PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The weights are the left operand, so the matrix instruction is as tall for one row as for many."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    first_part = tl.program_id(2) * OWN_PARTS
    has_row, has_output = rows < num_rows, outputs < WIDTH
    result = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for index in range(OWN_PARTS):
        part = first_part + index
        total = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
        for offset in range(PART_DEPTH // STEP):
            step = part * (PART_DEPTH // STEP) + offset
            inputs = step * STEP + tl.arange(0, STEP)
            has_input = inputs < DEPTH
            has_weight = has_output[:, None] & has_input[None, :]
            w = tl.load(weight + outputs[:, None] * DEPTH + inputs[None, :], has_weight, 0)
            values = tl.load(x + rows[None, :] * DEPTH + inputs[:, None], has_row[None, :] & has_input[:, None], 0.0)
            if scales is None:
                total = dot(w, values, total)
            else:
                scale = tl.load(scales + step * WIDTH + outputs, has_output, 0.0)
                total += dot(w, values, tl.full((OUTPUTS, ROWS), 0.0, tl.float32)) * scale[:, None]
        if bias is not None:
            total += tl.where(part == 0, tl.load(bias + outputs, has_output, 0.0), 0.0)[:, None]
        result = total if OWN_PARTS == 1 else result + total
    places = (rows[None, :] * tl.num_programs(2) + tl.program_id(2)) * WIDTH + outputs[:, None]
    tl.store(out + places, result, has_output[:, None] & has_row[None, :])


def matmul(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """Contiguous [rows, inputs] and [outputs, inputs] -> float32 [rows, parts, outputs]. Scales: [steps, outputs]."""
    tile = _SMALL if len(x) <= _SMALL.rows else _MEDIUM
    if len(x) >= _MIN_LARGE_ROWS:
        is_16_bit = x.itemsize == weight.itemsize == 2  # the others need too many registers for a large tile
        tile = _LARGE if is_16_bit else _MEDIUM._replace(adds_parts=True)
    if tile is not _SMALL and not _sums_alike(tile, x.device, x.dtype, weight.dtype):
        tile = _SMALL
    return _matmul_in_tiles(x, weight, scales, bias, tile)


def _matmul_in_tiles(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, tile: Tile) -> Tensor:
    (width, depth), step = weight.shape, inputs_per_step(x.dtype)
    num_steps = triton.cdiv(depth, step)
    num_parts = _count_parts(width, num_steps)
    own_parts = num_parts if tile.adds_parts else 1
    out = x.new_empty((len(x), num_parts // own_parts, width), dtype=torch.float32)
    launch(
        _matmul,
        (triton.cdiv(len(x), tile.rows), triton.cdiv(width, tile.outputs), out.shape[1]),
        *(x, weight, scales, bias, out, len(x)),
        WIDTH=width,
        DEPTH=depth,
        PART_DEPTH=num_steps // num_parts * step,
        OWN_PARTS=own_parts,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        STEP=step // tile.step_divisor,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out


def _count_parts(width: int, num_steps: int) -> int:
    choices = [parts for parts in range(2, min(_MAX_PARTS, num_steps // _MIN_STEPS) + 1) if num_steps % parts == 0]
    enough = (parts for parts in (1, *choices) if parts * triton.cdiv(width, _SMALL.outputs) >= _MIN_PROGRAMS)
    return next(enough, max(choices, default=1))


@functools.cache
def _sums_alike(tile: Tile, device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype) -> bool:
    """No vendor promises that two tile sizes sum alike. Where they do not, every batch takes the small one."""
    generator, num_steps = torch.Generator().manual_seed(0), 2 * _MIN_STEPS
    depth, width = num_steps * inputs_per_step(dtype), tile.outputs
    x = torch.randn(_SMALL.rows, depth, generator=generator).to(device, dtype)
    weight = (20 * torch.randn(width, depth, generator=generator)).to(weight_dtype).to(device)
    scales = None if weight_dtype.is_floating_point else torch.rand(num_steps, width, generator=generator).to(device)
    small, other = (_matmul_in_tiles(x, weight, scales, None, each).cpu().sum(1) for each in (_SMALL, tile))
    return torch.equal(small, other)

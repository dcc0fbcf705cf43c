"""Norms and activations. Their result is plain float32, or packed as the next linear layer wants it."""

import math
from typing import Any

import numpy as np
from numba import carray

from outrider.devices.cpu.kernels.compiling import Kernel, inlined, record
from outrider.devices.cpu.kernels.formats import (
    MAX_BLOCK_VALUES,
    block_stride,
    count_blocks,
    divide_up,
    pack_row,
    rows_per_tile,
)
from outrider.devices.cpu.kernels.native import floats_at, longs_at, pointer
from outrider.devices.cpu.kernels.vector import (
    WIDTH,
    Vector,
    absolute,
    copy,
    exp,
    fma,
    load,
    load_until,
    maximum,
    splat,
    store,
    tanh,
    total,
    where_less,
)

COPY, RMS_NORM, LAYER_NORM, SILU, GELU, GELU_TANH, RELU, TANH, SIGMOID = range(9)
UNPACKED = -1

_ARGUMENTS = record(
    "rows "  # address of the row count
    "function source source_stride width "
    "indices "  # the source row of each result row, if they differ
    "num_pieces "  # runs of `width` values in a row, each taken alone; only 1 can be packed
    "gain bias "  # of a norm, zero-padded to whole blocks
    "multiplier_offset "  # of a gated activation: bytes from its input to the values that multiply it
    "format out out_stride",
    floats="epsilon",
)


def _rowwise(address: int, task: int, num_tasks: int, scratch: int) -> None:
    op = carray(pointer(address), 1, _ARGUMENTS)[0]
    num_rows = longs_at(op.rows)[0]
    for row in range(task * num_rows // num_tasks, (task + 1) * num_rows // num_tasks):
        source = op.source + (longs_at(op.indices)[row] if op.indices else row) * op.source_stride
        for piece in range(op.num_pieces):
            offset = 4 * op.width * piece
            _transform(op, source + offset, scratch)
            if op.format == UNPACKED:
                copy(scratch, op.out + row * op.out_stride + offset, op.width)
            else:
                tile_rows, num_blocks = rows_per_tile(num_rows), count_blocks(op.format, op.width)
                stride = block_stride(op.format, tile_rows)
                tile = op.out + row // tile_rows * num_blocks * stride
                pack_row(scratch, op.format, num_blocks, tile, stride, row % tile_rows)


@inlined
def _transform(op: Any, source: int, out: int) -> None:
    """Writes whole blocks, zero-padded."""
    function, width, multiplier_offset = op.function, op.width, op.multiplier_offset
    padded = divide_up(width, MAX_BLOCK_VALUES) * MAX_BLOCK_VALUES
    for index in range(0, padded, WIDTH):
        x = _activate(function, load_until(source, index, width))
        if multiplier_offset:
            x = x * load_until(source + multiplier_offset, index, width)
        store(out, index, x)
    if function == LAYER_NORM:
        _center(out, width, padded)
    if function in (RMS_NORM, LAYER_NORM):
        _normalize(out, width, padded, op.gain, op.bias, op.epsilon)


@inlined
def _center(values: int, width: int, padded: int) -> None:
    sums = splat(0.0)
    for index in range(0, padded, WIDTH):
        sums = sums + load(values, index)
    mean = total(sums) / np.float32(width)
    for index in range(0, padded, WIDTH):
        store(values, index, load(values, index) - mean)
    for index in range(width, padded):
        floats_at(values)[index] = 0


@inlined
def _normalize(values: int, width: int, padded: int, gain: int, bias: int, epsilon: float) -> None:
    squares = splat(0.0)
    for index in range(0, padded, WIDTH):
        x = load(values, index)
        squares = fma(x, x, squares)
    factor = np.float32(1) / np.sqrt(total(squares) / np.float32(width) + epsilon)
    for index in range(0, padded, WIDTH):
        x = load(values, index) * factor * load(gain, index)
        store(values, index, x + load(bias, index) if bias else x)


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_SQRT_HALF = math.sqrt(0.5)


@inlined
def _activate(function: int, x: Vector) -> Vector:
    if function < SILU:
        return x
    if function == SILU:
        return x / (1.0 + exp(0.0 - x))
    if function == GELU_TANH:
        return x / (1.0 + exp(fma(x * x, 0.044715, 1.0) * x * -_GELU_SLOPE))
    if function == GELU:
        tail = 0.5 * _erfc(absolute(x) * _SQRT_HALF)
        return x * where_less(x, 0.0, tail, 1.0 - tail)
    if function == RELU:
        return maximum(x, splat(0.0))
    if function == TANH:
        return tanh(x)
    return 1.0 / (1.0 + exp(0.0 - x))


@inlined
def _erfc(x: Vector) -> Vector:
    """For x >= 0, within 1.5e-7: Abramowitz and Stegun, formula 7.1.26."""
    t = 1.0 / fma(x, 0.3275911, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    return series * t * exp(0.0 - x * x)


ROWWISE = Kernel(_rowwise, _ARGUMENTS)

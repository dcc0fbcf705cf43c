"""The matmul: packed inputs times weight panels."""

import functools
from typing import Any

from numba import carray

from outrider.devices.cpu.kernels.compiling import Kernel, inlined, record, specialized
from outrider.devices.cpu.kernels.formats import INTEGER_FORMATS, NUM_PLANES, block_stride, divide_up, rows_per_tile
from outrider.devices.cpu.kernels.isa import ISA, MAX_ROWS, PANEL
from outrider.devices.cpu.kernels.native import longs_at, pointer
from outrider.devices.cpu.kernels.tile import tile, weight_block_bytes
from outrider.devices.cpu.kernels.vector import WIDTH, load, store

_ARGUMENTS = record(
    "rows "  # address of the row count
    "inputs num_blocks "
    "panels "  # address of each panel, and one more to prefetch
    "plane_gaps "  # of each panel
    "task_starts "  # first panel of each task, and the panel count
    "scales "  # of each column, if its weights have one
    "bias out out_stride adds_to_out"
)
_AHEAD_PER_ROW, _MAX_AHEAD = ISA.prefetch_bytes
_MAX_INTERLEAVED = ISA.max_interleaved_tiles
_ROW_BYTES = 4 * PANEL
SCRATCH_BYTES = _MAX_INTERLEAVED * MAX_ROWS * _ROW_BYTES


@functools.cache
def linear_kernel(format_: int) -> Kernel:
    """A few tiles are interleaved, taking turns on a few blocks of a panel, so that they read memory evenly."""
    block_bytes, num_planes = weight_block_bytes(format_), NUM_PLANES[format_]

    def linear(address: int, task: int, _num_tasks: int, scratch: int) -> None:
        op = carray(pointer(address), 1, _ARGUMENTS)[0]
        num_rows = longs_at(op.rows)[0]
        reach = min(_AHEAD_PER_ROW * num_rows, _MAX_AHEAD) // num_planes
        if _MAX_INTERLEAVED > 1 and MAX_ROWS < num_rows <= _MAX_INTERLEAVED * MAX_ROWS:
            _multiply(format_, block_bytes, True, op, num_rows, task, reach, scratch)
        elif num_rows:
            _multiply(format_, block_bytes, False, op, num_rows, task, reach, scratch)

    return Kernel(linear, _ARGUMENTS, variant=str(format_))


@specialized
def _multiply(
    format_: int, block_bytes: int, interleaved: bool, op: Any, num_rows: int, task: int, reach: int, scratch: int
) -> None:
    """Unless they are `interleaved`, each tile goes through a whole panel before the next starts."""
    num_blocks, panels, tile_rows = op.num_blocks, longs_at(op.panels), rows_per_tile(num_rows)
    num_tiles, stride = divide_up(num_rows, tile_rows), block_stride(format_, tile_rows)
    share = divide_up(block_bytes, num_tiles)
    for panel in range(longs_at(op.task_starts)[task], longs_at(op.task_starts)[task + 1]):
        # Many tiles each prefetch a part of the next panel, so memory stays busy while they compute.
        ahead = panels[panel] + reach if interleaved or num_tiles == 1 else panels[panel + 1]
        gap, block = longs_at(op.plane_gaps)[panel], 0
        while block < num_blocks:
            # Integer sums leave their registers after each block anyway. Others are stored and loaded for each turn.
            length = num_blocks if not interleaved else 1 if format_ in INTEGER_FORMATS else min(8, num_blocks - block)
            inputs, weights, row = op.inputs + block * stride, panels[panel] + block * block_bytes, 0
            while row < num_rows:
                count, sums = min(tile_rows, num_rows - row), scratch + (row * _ROW_BYTES if interleaved else 0)
                tile(format_, count, inputs, stride, weights, gap, length, sums, _ROW_BYTES, block, ahead, share)
                if not interleaved:
                    _store_results(op, sums, range(row, row + count), panel)
                inputs, ahead, row = inputs + num_blocks * stride, ahead + length * share, row + tile_rows
            block += length
        if interleaved:
            _store_results(op, scratch, range(num_rows), panel)


@inlined
def _store_results(op: Any, sums: int, rows: range, panel: int) -> None:
    scales, bias, adds_to_out = op.scales, op.bias, op.adds_to_out
    for row in rows:
        out = op.out + row * op.out_stride
        for index in range(0, PANEL, WIDTH):
            column = panel * PANEL + index
            result = load(sums, (row - rows.start) * PANEL + index)
            if scales:
                result = result * load(scales, column)
            if bias:
                result = result + load(bias, column)
            if adds_to_out:
                result = result + load(out, column)
            store(out, column, result)

"""Packed inputs times weight panels.

Memory is fastest when a core reads several far-apart streams at an even pace. So a task's panels form a few
streams that take short turns, and a group of tiles uses each turn's weights while they are in the first-level cache.
"""

import functools
from typing import Any

from numba import carray

from outrider.devices.cpu.kernels.compiling import Kernel, inlined, record, specialized
from outrider.devices.cpu.kernels.formats import INTEGER_FORMATS, block_stride, divide_up, rows_per_tile
from outrider.devices.cpu.kernels.isa import ISA, MAX_ROWS, PANEL
from outrider.devices.cpu.kernels.native import longs_at, pointer
from outrider.devices.cpu.kernels.tile import tile, weight_block_bytes
from outrider.devices.cpu.kernels.vector import WIDTH, load, store

_ARGUMENTS = record(
    "rows "  # address of the row count
    "inputs num_blocks "
    "panels "  # address of each panel, and one more to prefetch
    "task_starts "  # first panel of each task, and the panel count
    "scales "  # of each column, if its weights have one
    "bias out out_stride adds_to_out"
)
_NUM_STREAMS, _GROUP_TILES = ISA.num_streams, ISA.group_tiles
_AHEAD_PER_ROW, _MAX_AHEAD = ISA.prefetch_bytes
_ROW_BYTES = 4 * PANEL
_STREAM_BYTES = _GROUP_TILES * MAX_ROWS * _ROW_BYTES
_WHOLE_PANEL = 1 << 30
SCRATCH_BYTES = _NUM_STREAMS * _STREAM_BYTES


@functools.cache
def linear_kernel(format_: int) -> Kernel:
    block_bytes = weight_block_bytes(format_)
    # Integer sums leave their registers after each block anyway. Others are stored and loaded again for each turn.
    turn = _WHOLE_PANEL if _NUM_STREAMS == 1 else 1 if format_ in INTEGER_FORMATS else 4

    def linear(address: int, task: int, _num_tasks: int, scratch: int) -> None:
        op = carray(pointer(address), 1, _ARGUMENTS)[0]
        num_rows, task_starts = longs_at(op.rows)[0], longs_at(op.task_starts)
        if num_rows == 0:
            return
        start, end = task_starts[task], task_starts[task + 1]
        stream_length, group_rows = divide_up(end - start, _NUM_STREAMS), _GROUP_TILES * rows_per_tile(num_rows)
        for leader in range(start, start + stream_length):
            for first_row in range(0, num_rows, group_rows):
                rows, panels = range(first_row, min(first_row + group_rows, num_rows)), (leader, end, stream_length)
                _multiply(format_, block_bytes, turn, op, num_rows, rows, panels, scratch)
                for stream, panel in enumerate(range(leader, end, stream_length)):
                    _deliver(op, scratch + stream * _STREAM_BYTES, rows, panel)

    return Kernel(linear, _ARGUMENTS, variant=str(format_))


@specialized
def _multiply(
    format_: int, block_bytes: int, turn: int, op: Any, num_rows: int, rows: range, panels: Any, scratch: int
) -> None:
    """A group of rows times a panel of each stream."""
    num_blocks, addresses, (leader, end, stream_length) = op.num_blocks, longs_at(op.panels), panels
    tile_rows, first_row, count = rows_per_tile(num_rows), rows.start, rows.stop - rows.start
    stride, first_tile = block_stride(format_, tile_rows), first_row // tile_rows
    inputs = op.inputs + first_tile * num_blocks * stride
    reach, ahead_stride = min(_AHEAD_PER_ROW * count, _MAX_AHEAD), divide_up(block_bytes, divide_up(count, tile_rows))
    if _NUM_STREAMS == 1 and num_rows > tile_rows:  # the tiles share out the fetching of the next panel
        ahead_stride = divide_up(block_bytes, divide_up(num_rows, tile_rows))
        reach = addresses[leader + 1] - addresses[leader] + first_tile * num_blocks * ahead_stride
    for block in range(0, num_blocks, turn):
        length, panel, sums = 1 if turn == 1 else min(turn, num_blocks - block), leader, scratch
        while panel < end:
            weights = addresses[panel] + block * block_bytes
            source, ahead, row = inputs + block * stride, weights + reach, 0
            while row < count:
                height, out = min(tile_rows, count - row), sums + row * _ROW_BYTES
                tile(format_, height, source, stride, weights, length, out, _ROW_BYTES, block, ahead, ahead_stride)
                source, ahead, row = source + num_blocks * stride, ahead + length * ahead_stride, row + tile_rows
            panel, sums = panel + stream_length, sums + _STREAM_BYTES


@inlined
def _deliver(op: Any, sums: int, rows: range, panel: int) -> None:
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

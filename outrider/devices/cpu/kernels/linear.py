"""Packed inputs times weight panels."""

from numba import carray

from outrider.devices.cpu.kernels.compiling import Kernel, inlined, record
from outrider.devices.cpu.kernels.formats import block_stride, divide_up, rows_per_tile
from outrider.devices.cpu.kernels.isa import ISA, MAX_ROWS, PANEL
from outrider.devices.cpu.kernels.native import longs_at, pointer
from outrider.devices.cpu.kernels.tile import call_tile
from outrider.devices.cpu.kernels.vector import WIDTH, load, store

_ARGUMENTS = record(
    "rows "  # address of the row count
    "inputs tile num_blocks weight_block_bytes "
    "panels "  # address of each panel, and one more to prefetch
    "task_starts "  # first panel of each task, and the panel count
    "scales "  # of each column, if its weights have one
    "bias out out_stride adds_to_out"
)
_NEAR, _FAR, _IN_TURNS = ISA.prefetch_bytes
MAX_TILES_IN_TURN = ISA.max_tiles_in_turn
_TURN_BLOCKS = 8  # they stay in the first-level cache for the next tile; fewer, and the calls cost too much


def _linear(address: int, task: int, _num_tasks: int, scratch: int) -> None:
    op = carray(pointer(address), 1, _ARGUMENTS)[0]
    num_rows = longs_at(op.rows)[0]
    if num_rows == 0:
        return
    tile_rows = rows_per_tile(num_rows)
    num_tiles = divide_up(num_rows, tile_rows)
    stride = block_stride(tile_rows)
    ahead_stride = divide_up(op.weight_block_bytes, num_tiles)
    # A few tiles take turns on short runs of a panel, so that they read memory as one steady stream.
    takes_turns = 1 < num_tiles <= MAX_TILES_IN_TURN
    run = _TURN_BLOCKS if takes_turns else op.num_blocks
    reach = _IN_TURNS if takes_turns else _FAR if num_rows == MAX_ROWS else _NEAR
    panels, task_starts = longs_at(op.panels), longs_at(op.task_starts)
    for panel in range(task_starts[task], task_starts[task + 1]):
        # Otherwise they share out the fetching of the next panel, so memory stays busy while they compute.
        ahead = panels[panel] + reach if num_tiles == 1 or takes_turns else panels[panel + 1]
        for block in range(0, op.num_blocks, run):
            num_blocks, weights = min(run, op.num_blocks - block), panels[panel] + block * op.weight_block_bytes
            for tile in range(num_tiles):
                first_row = tile * tile_rows
                count = min(tile_rows, num_rows - first_row)
                inputs = op.inputs + (tile * op.num_blocks + block) * stride
                sums = scratch + 4 * PANEL * first_row if takes_turns else scratch
                call_tile(
                    op.tile, count, inputs, stride, weights, num_blocks, sums, 4 * PANEL, block, ahead, ahead_stride
                )
                ahead += ahead_stride * num_blocks
                for row in range(count if block + num_blocks == op.num_blocks else 0):
                    out = op.out + (first_row + row) * op.out_stride
                    _deliver(sums + 4 * PANEL * row, op.scales, op.bias, out, panel * PANEL, op.adds_to_out)


@inlined
def _deliver(sums: int, scales: int, bias: int, out: int, first_column: int, adds_to_out: int) -> None:
    for index in range(0, PANEL, WIDTH):
        column = first_column + index
        result = load(sums, index)
        if scales:
            result = result * load(scales, column)
        if bias:
            result = result + load(bias, column)
        if adds_to_out:
            result = result + load(out, column)
        store(out, column, result)


LINEAR = Kernel(_linear, _ARGUMENTS)

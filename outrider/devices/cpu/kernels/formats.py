"""How a matmul's operands lie in memory.

Weights lie in panels of PANEL columns, each laid out [depth][column], where a step along the depth holds as
many values as one multiply instruction takes. Inputs lie in tiles of up to MAX_ROWS rows, each laid out
[block][row], where a block is a row's values for 16 steps, which fill one cache line. A block of INT16_DOT
has 32 steps, in two lines.
"""

import numpy as np

from outrider.devices.cpu.kernels.compiling import inlined
from outrider.devices.cpu.kernels.isa import HAS_INT16_DOT, MAX_ROWS
from outrider.devices.cpu.kernels.native import floats_at, shorts_at, words_at
from outrider.devices.cpu.kernels.vector import (
    WIDTH,
    Vector,
    absolute,
    hadamard,
    lane,
    largest,
    load,
    maximum,
    nearest_whole,
    partners,
    splat,
    store,
    store_bfloat16,
    store_int8,
    store_int16,
    total,
)

# The first three take float32 inputs. The dot formats round or quantize their inputs to match.
# PALETTE_DOT is BFLOAT16_DOT with its weights compressed, and gives the same bits.
# ROUGH_INT8_DOT is for drafters on AVX2: it has fewer levels than INT8_DOT, and takes a fifth less arithmetic.
FLOAT32, FLOAT16, BFLOAT16, BFLOAT16_DOT, PALETTE_DOT, INT16_DOT, INT8_DOT, ROUGH_INT8_DOT = range(8)
WEIGHT_BYTES = (4, 2, 2, 2, 2, 2, 1, 1)
VALUES_PER_STEP = (1, 1, 1, 2, 2, 2, 4, 4)
INT8_FORMATS = (INT8_DOT, ROUGH_INT8_DOT)
INTEGER_FORMATS = (INT16_DOT, *INT8_FORMATS)  # a block is summed exactly, and then scaled and added in float32

# Memory is fastest with several far-apart sequential reads at once. So on AVX2 the steps of integer weights go
# round-robin to four planes, each laid out [panel][block][step]. An int8 block's scales are split between them.
NUM_PLANES = tuple(4 if HAS_INT16_DOT and format_ in INTEGER_FORMATS else 1 for format_ in range(8))

LINE = 64
BLOCK_STEPS = 16
BLOCK_HEADER = 2 * LINE  # before a block's rows: for integers, a ROW_HEADER for each of them
BLOCK_VALUES = (16, 16, 16, 32, 32, 64, 64, 64)
MAX_BLOCK_VALUES = max(BLOCK_VALUES)

# No sum of products exceeds the product of its operands' lengths. For a block of INT16_DOT, that must fit in 31 bits.
MAX_WEIGHTS_LENGTH, MAX_INPUTS_LENGTH = 98000, 21900  # before rounding, which can add 4

# AVX2 sums int8 products in 16 bits, for a run of steps at a time: one sum takes the first two values of each step,
# and another the last two. Both operands' lengths stay within 181, since 181**2 < 2**15.
RUN_STEPS = {INT8_DOT: 4, ROUGH_INT8_DOT: BLOCK_STEPS}
MAX_RUN_LENGTH = 178  # before rounding, which can add nearly 3
ROW_HEADER = 20 if HAS_INT16_DOT else 8  # a scale, and where each run's sums start


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def packed_input_bytes(num_rows: int, depth: int) -> int:
    """Enough for any format."""
    num_blocks = round_up(depth, MAX_BLOCK_VALUES) // BLOCK_STEPS
    return -(-num_rows // MAX_ROWS) * num_blocks * (BLOCK_HEADER + MAX_ROWS * LINE)


@inlined
def divide_up(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


@inlined
def count_blocks(format_: int, depth: int) -> int:
    return divide_up(depth, BLOCK_VALUES[format_])


@inlined
def rows_per_tile(num_rows: int) -> int:
    """Even tiles, since a short last one would wait on instruction latency."""
    return divide_up(num_rows, divide_up(num_rows, MAX_ROWS))


@inlined
def row_bytes(format_: int) -> int:
    """Of a block of inputs."""
    return 4 * BLOCK_VALUES[format_] // VALUES_PER_STEP[format_]


@inlined
def block_stride(format_: int, tile_rows: int) -> int:
    return BLOCK_HEADER + tile_rows * row_bytes(format_)


@inlined
def pack_row(values: int, format_: int, num_blocks: int, tile: int, stride: int, row: int) -> None:
    """Writes float32 `values`, zero-padded to whole blocks, as one row of an input tile."""
    for block in range(num_blocks):
        header = tile + block * stride
        line = header + BLOCK_HEADER + row * row_bytes(format_)
        if format_ in INT8_FORMATS:
            _quantize_block(values + block * 4 * LINE, line, header + ROW_HEADER * row, format_ == ROUGH_INT8_DOT)
        elif format_ == INT16_DOT:
            _round_block(values + block * 4 * LINE, line, header + ROW_HEADER * row)
        elif format_ in (BFLOAT16_DOT, PALETTE_DOT):
            store_bfloat16(line, 0, load(values, 2 * block * WIDTH))
            store_bfloat16(line, WIDTH, load(values, (2 * block + 1) * WIDTH))
        else:
            store(line, 0, load(values, block * WIDTH))


@inlined
def _round_block(values: int, line: int, header: int) -> None:
    a, b, c, d = load(values, 0), load(values, WIDTH), load(values, 2 * WIDTH), load(values, 3 * WIDTH)
    scale = np.sqrt(total(a * a + b * b + c * c + d * d) + np.float32(1e-30)) / np.float32(MAX_INPUTS_LENGTH)
    for index, part in enumerate((a, b, c, d)):
        store_int16(line, index * WIDTH, nearest_whole(part / scale))
    floats_at(header)[0] = scale


@inlined
def _run_totals(x: Vector) -> Vector:
    """Each lane gets the total of the lanes that share its 16-bit sum."""
    x = x + partners(x, 1)
    x = x + partners(x, 4)
    return x + partners(x, 8)


@inlined
def _magnitude(x: Vector) -> Vector:
    """What must fit in 127 levels. AVX2 first adds neighbours' products, which saturate at 255 times 128."""
    return maximum(absolute(x), absolute(x + partners(x, 1))) if HAS_INT16_DOT else absolute(x)


@inlined
def _longest_run(a: Vector, b: Vector, c: Vector, d: Vector, is_one_run: bool) -> float:
    a, b, c, d = a * a, b * b, c * c, d * d
    if is_one_run:
        return np.sqrt(largest(_run_totals(a + b + c + d)))
    return np.sqrt(largest(maximum(maximum(_run_totals(a), _run_totals(b)), maximum(_run_totals(c), _run_totals(d)))))


@inlined
def _quantize_block(values: int, line: int, header: int, is_one_run: bool) -> None:
    """First rotates the block by the Hadamard matrix, as its weights were, so that no outlier sets the scale."""
    a, b = hadamard(load(values, 0)), hadamard(load(values, WIDTH))
    c, d = hadamard(load(values, 2 * WIDTH)), hadamard(load(values, 3 * WIDTH))
    a, b, c, d = a + b, a - b, c + d, c - d
    a, b, c, d = a + c, b + d, a - c, b - d
    peaks = maximum(maximum(_magnitude(a), _magnitude(b)), maximum(_magnitude(c), _magnitude(d)))
    peak = max(largest(peaks), np.float32(1e-15))  # its square must not vanish
    if HAS_INT16_DOT:
        peak = max(peak, _longest_run(a, b, c, d, is_one_run) * np.float32(127 / MAX_RUN_LENGTH))
    factor = np.float32(127) / peak
    floats_at(header)[0] = peak / np.float32(127)
    sums = splat(0.0)
    for index, part in enumerate((a, b, c, d)):
        levels = nearest_whole(part * factor)
        store_int8(line, index * WIDTH, levels)
        sums = sums + levels
        if HAS_INT16_DOT and not is_one_run:
            _store_start(levels, header + 4 + 4 * index)
    if is_one_run or not HAS_INT16_DOT:
        _store_start(sums, header + 4)


@inlined
def _store_start(levels: Vector, address: int) -> None:
    """A run's sums start from what cancels the offset of weights stored unsigned."""
    if HAS_INT16_DOT:
        totals, starts = _run_totals(levels), shorts_at(address)
        starts[0], starts[1] = -128 * np.int32(lane(totals, 0)), -128 * np.int32(lane(totals, 2))
    else:
        words_at(address)[0] = -128 * np.int32(total(levels))

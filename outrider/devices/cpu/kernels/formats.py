"""How a matrix product's operands lie in memory.

Weights lie in panels of PANEL columns, each laid out [depth][column], where a step along the depth holds as
many values as one multiply instruction takes. Inputs lie in tiles of up to MAX_ROWS rows, each laid out
[block][row], where a block is the 16 steps of a row that fill one cache line.
"""

import numpy as np

from outrider.devices.cpu.kernels.compiling import inlined
from outrider.devices.cpu.kernels.isa import HAS_AVX2, HAS_INT8_DOT, MAX_ROWS
from outrider.devices.cpu.kernels.native import floats_at, words_at
from outrider.devices.cpu.kernels.vector import (
    WIDTH,
    Vector,
    absolute,
    hadamard,
    largest,
    load,
    maximum,
    nearest_whole,
    splat,
    store,
    store_bfloat16,
    store_int8,
    store_int16,
    swap_neighbours,
    total,
)

# The first three take float32 inputs. The dot formats round or quantize their inputs to match.
# PALETTE_DOT is BFLOAT16_DOT with its weights compressed, and gives the same bits.
FLOAT32, FLOAT16, BFLOAT16, BFLOAT16_DOT, PALETTE_DOT, INT16_DOT, INT8_DOT = range(7)
WEIGHT_BYTES = (4, 2, 2, 2, 2, 2, 1)
VALUES_PER_STEP = (1, 1, 1, 2, 2, 2, 4)
INTEGER_FORMATS = (INT16_DOT, INT8_DOT)  # a block is summed exactly, and then scaled and added in float32

LINE = 64
BLOCK_STEPS = 16
BLOCK_HEADER = 2 * LINE  # before a block's rows: for integers, each row's scale and starting sum
MAX_BLOCK_VALUES = BLOCK_STEPS * max(VALUES_PER_STEP)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def packed_input_bytes(num_rows: int, depth: int) -> int:
    """Enough for any format."""
    return -(-num_rows // MAX_ROWS) * -(-depth // BLOCK_STEPS) * (BLOCK_HEADER + MAX_ROWS * LINE)


@inlined
def divide_up(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


@inlined
def count_blocks(format_: int, depth: int) -> int:
    return divide_up(depth, BLOCK_STEPS * VALUES_PER_STEP[format_])


@inlined
def rows_per_tile(num_rows: int) -> int:
    """Even tiles, since a short last one would wait on instruction latency."""
    return divide_up(num_rows, divide_up(num_rows, MAX_ROWS))


@inlined
def block_stride(tile_rows: int) -> int:
    return BLOCK_HEADER + tile_rows * LINE


@inlined
def pack_row(values: int, format_: int, num_blocks: int, tile: int, stride: int, row: int) -> None:
    """Writes float32 `values`, zero-padded to whole blocks, as one row of an input tile."""
    for block in range(num_blocks):
        header = tile + block * stride
        line = header + BLOCK_HEADER + row * LINE
        if format_ == INT8_DOT:
            _quantize_block(values + block * 4 * LINE, line, header + 8 * row)
        elif format_ == INT16_DOT:
            _round_block(values + block * 2 * LINE, line, header + 8 * row)
        elif format_ in (BFLOAT16_DOT, PALETTE_DOT):
            store_bfloat16(line, 0, load(values, 2 * block * WIDTH))
            store_bfloat16(line, WIDTH, load(values, (2 * block + 1) * WIDTH))
        else:
            store(line, 0, load(values, block * WIDTH))


@inlined
def _round_block(values: int, line: int, header: int) -> None:
    """The levels' sizes add up to less than 2**16, so no sum of products with 16-bit weights overflows."""
    a, b = load(values, 0), load(values, WIDTH)
    size, peak = total(absolute(a) + absolute(b)), largest(maximum(absolute(a), absolute(b)))
    # `size` differs from itself if it is NaN, which `max` would lose and the scale must pass on.
    scale = (max(size, 2 * peak) + np.float32(1e-30)) / np.float32(65500) if size == size else size
    store_int16(line, 0, nearest_whole(a / scale))
    store_int16(line, WIDTH, nearest_whole(b / scale))
    floats_at(header)[0] = scale


@inlined
def _reach(x: Vector) -> Vector:
    """What must fit in 127 levels. AVX2 adds neighbours' products in 16 bits, which hold 255 times 128."""
    if HAS_AVX2 and not HAS_INT8_DOT:
        return maximum(absolute(x), absolute(x + swap_neighbours(x)))
    return absolute(x)


@inlined
def _quantize_block(values: int, line: int, header: int) -> None:
    """First rotates the block by the Hadamard matrix, as its weights were, so that no outlier sets the scale."""
    a, b = hadamard(load(values, 0)), hadamard(load(values, WIDTH))
    c, d = hadamard(load(values, 2 * WIDTH)), hadamard(load(values, 3 * WIDTH))
    a, b, c, d = a + b, a - b, c + d, c - d
    a, b, c, d = a + c, b + d, a - c, b - d
    peaks = maximum(maximum(_reach(a), _reach(b)), maximum(_reach(c), _reach(d)))
    peak = max(largest(peaks), np.float32(1e-30))
    factor = np.float32(127) / peak
    sums = splat(0.0)
    for index, part in enumerate((a, b, c, d)):
        levels = nearest_whole(part * factor)
        store_int8(line, index * WIDTH, levels)
        sums = sums + levels
    floats_at(header)[0] = peak / np.float32(127)
    words_at(header)[1] = -128 * np.int32(total(sums))  # cancels the offset of weights stored unsigned

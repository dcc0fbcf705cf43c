"""The generator of the one inner loop that linear layers and attention share.

A tile is a few input rows times one weight panel, with every sum held in a register. Each sum is one chain
of multiply-adds in depth order, so it does not depend on how many rows share the tile.
"""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from outrider.devices.cpu.kernels import formats, palette
from outrider.devices.cpu.kernels.avx2_block import Avx2Block
from outrider.devices.cpu.kernels.formats import BLOCK_HEADER, BLOCK_STEPS, LINE, ROW_HEADER
from outrider.devices.cpu.kernels.isa import HAS_AVX2, HAS_INT8_DOT, HAS_INT16_DOT, LANES, MAX_ROWS, PANEL
from outrider.devices.cpu.kernels.native import F32, I8, I16, I32, I64, emit_prefetch, instruction
from outrider.devices.cpu.kernels.vector import emit_fma, emit_splat

_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_UNROLL = 2  # steps in an iteration of the loop

_Sums = dict[tuple[int, int], ir.Value]  # by row, and half of the panel
_Reader = Callable[[ir.Value, int], list[ir.Value]]  # the two registers of weights for an iteration and a step in it


def step_bytes(format_: int) -> int:
    return PANEL * formats.VALUES_PER_STEP[format_] * formats.WEIGHT_BYTES[format_]


def weight_block_bytes(format_: int) -> int:
    """In each plane. An int8 block ends with a float32 scale for each column."""
    if format_ == formats.PALETTE_DOT:
        return palette.BLOCK_BYTES
    column_bytes = formats.BLOCK_VALUES[format_] * formats.WEIGHT_BYTES[format_] + 4 * (format_ in formats.INT8_FORMATS)
    return PANEL * column_bytes // formats.NUM_PLANES[format_]


class _TileEmitter:
    def __init__(self, builder: ir.IRBuilder, format_: int, num_rows: int) -> None:
        self.b = builder
        self.format = format_
        self.cells = [(row, half) for row in range(num_rows) for half in range(2)]
        self.sums = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in self.cells}

    def emit(self, *arguments: ir.Value) -> None:
        inputs, input_stride, weights, plane_gap, num_blocks, out, out_stride, resume, ahead, ahead_stride = arguments
        b = self.b
        if self.format in formats.INTEGER_FORMATS:
            self._keep_sums_in(out, out_stride, resume)
        else:
            with b.if_then(b.icmp_signed("!=", resume, I64(0))):
                self._load_sums(out, out_stride)
        with cgutils.for_range(b, num_blocks) as block:
            self._emit_block(
                b.add(inputs, b.mul(block.index, input_stride)),
                b.add(weights, b.mul(block.index, I64(weight_block_bytes(self.format)))),
                plane_gap,
                b.add(ahead, b.mul(block.index, ahead_stride)),
                ahead_stride,
            )
        if self.format not in formats.INTEGER_FORMATS:
            self._store_sums(out, out_stride)

    def _emit_block(
        self, inputs: ir.Value, weights: ir.Value, plane_gap: ir.Value, ahead: ir.Value, ahead_stride: ir.Value
    ) -> None:
        b = self.b
        steps = functools.partial(self._emit_steps, inputs, ahead, b.udiv(ahead_stride, I64(BLOCK_STEPS // _UNROLL)))
        if self.format in formats.INTEGER_FORMATS and HAS_INT16_DOT:
            block = Avx2Block(b, self.format, len(self.cells) // 2, inputs, weights, plane_gap, ahead, ahead_stride)
            self._add_scaled(block.sums(), inputs, block.scales())
        elif self.format == formats.INT8_DOT:
            pointers = self._start_int8_sums(inputs)
            steps(pointers, functools.partial(self._load_weights, weights))
            end = BLOCK_STEPS * step_bytes(self.format)
            scales = [self._load(weights, end + 4 * LANES * half, _FLOATS) for half in range(2)]
            self._add_scaled({cell: b.load(pointer) for cell, pointer in pointers.items()}, inputs, scales)
        elif self.format == formats.PALETTE_DOT:
            is_elsewhere = b.icmp_signed(
                "==", self._load(weights, palette.PALETTE_BYTES - 1, I8), I8(palette.ELSEWHERE)
            )
            with b.if_else(is_elsewhere, likely=False) as (elsewhere, here):
                with elsewhere:
                    steps(self.sums, functools.partial(self._load_weights, self._load(weights, 0, I64)))
                with here:
                    steps(self.sums, self._palette_reader(weights))
        else:
            steps(self.sums, functools.partial(self._load_weights, weights))

    def _emit_steps(
        self, inputs: ir.Value, ahead: ir.Value, ahead_stride: ir.Value, sums: _Sums, read: _Reader
    ) -> None:
        b = self.b
        with cgutils.for_range(b, I64(BLOCK_STEPS // _UNROLL)) as loop:
            for line in range(round(weight_block_bytes(self.format) * _UNROLL / BLOCK_STEPS / LINE + 0.4)):
                emit_prefetch(b, b.add(b.add(ahead, b.mul(loop.index, ahead_stride)), I64(line * LINE)))
            for offset in range(_UNROLL):
                halves = read(loop.index, offset)
                values = b.add(inputs, b.mul(loop.index, I64(4 * _UNROLL)))
                for row, half in self.cells:
                    if half == 0:
                        value = emit_splat(b, self._load(values, BLOCK_HEADER + row * LINE + 4 * offset, I32), LANES)
                    b.store(self._multiply_add(value, halves[half], b.load(sums[row, half])), sums[row, half])

    def _palette_reader(self, block: ir.Value) -> _Reader:
        b, indices = self.b, ir.VectorType(I32, LINE)
        highs = self._load(block, 0, ir.VectorType(I8, palette.PALETTE_BYTES))
        highs = b.bitcast(b.shuffle_vector(highs, highs, indices([at % 16 for at in range(LINE)])), _INTS)
        byte_of_weight = palette.WEIGHT_OF_BYTE.argsort().reshape(2, -1).tolist()

        def read(pair: ir.Value, offset: int) -> list[ir.Value]:
            at = b.add(block, b.mul(pair, I64(palette.STEP_PAIR_BYTES)))
            # In assembly, or LLVM would keep the first step's load in a register that the sums need.
            shift = (
                f"vpsrld $${4 * offset}, {palette.PALETTE_BYTES}($1), $0"
                if offset
                else f"vmovdqu32 {palette.PALETTE_BYTES}($1), $0"
            )
            nibbles = b.asm(ir.FunctionType(_INTS, [I64]), shift, "=v,r", [at], side_effect=False)
            high = self._assembly("vpshufb $2, $1, $0", "=v,v,v", highs, b.and_(nibbles, _INTS(0x0F0F0F0F)))
            low = self._load(at, palette.PALETTE_BYTES + LINE * (1 + offset), ir.VectorType(I8, LINE))
            orders = (indices([side + byte for byte in half for side in (0, LINE)]) for half in byte_of_weight)
            return [b.bitcast(b.shuffle_vector(low, b.bitcast(high, low.type), order), _INTS) for order in orders]

        return read

    def _load(self, address: ir.Value, offset: int, value_type: ir.Type) -> ir.Value:
        return self.b.load(self.b.inttoptr(self.b.add(address, I64(offset)), value_type.as_pointer()), align=1)

    def _load_weights(self, block: ir.Value, pair: ir.Value, offset: int) -> list[ir.Value]:
        b = self.b
        address = b.add(block, b.mul(b.add(b.mul(pair, I64(_UNROLL)), I64(offset)), I64(step_bytes(self.format))))
        if self.format == formats.BFLOAT16:  # a shift and a mask give the even and the odd columns
            pairs = self._load(address, 0, _INTS)
            return [b.shl(pairs, _INTS(16)), b.and_(pairs, _INTS(-1 << 16))]
        if self.format == formats.FLOAT16:
            return [self._widen(self._load(address, 2 * LANES * half, ir.VectorType(I16, LANES))) for half in range(2)]
        return [self._load(address, 4 * LANES * half, _INTS) for half in range(2)]

    def _widen(self, float16_bits: ir.Value) -> ir.Value:
        b = self.b
        if HAS_AVX2:
            return b.fpext(b.bitcast(float16_bits, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
        sign_and_magnitude = b.and_(b.shl(b.sext(float16_bits, _INTS), _INTS(13)), _INTS(~0x70000000))
        return b.fmul(b.bitcast(sign_and_magnitude, _FLOATS), _FLOATS(2.0**112))

    def _multiply_add(self, value: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
        b = self.b
        if self.format in (formats.BFLOAT16_DOT, formats.PALETTE_DOT):
            return self._assembly("vdpbf16ps $3, $2, $0", "=v,0,v,v", sums, weights, value)
        if self.format != formats.INT8_DOT:
            return emit_fma(b, b.bitcast(value, _FLOATS), b.bitcast(weights, _FLOATS), sums)
        if HAS_INT8_DOT:
            return self._assembly("vpdpbusd $3, $2, $0", "=v,0,v,v", sums, weights, value)
        narrow, wide = ir.VectorType(I8, 4 * LANES), ir.VectorType(I32, 4 * LANES)
        products = b.mul(b.sext(b.bitcast(value, narrow), wide), b.zext(b.bitcast(weights, narrow), wide))
        for first in range(4):
            sums = b.add(sums, b.shuffle_vector(products, products, _INTS(list(range(first, 4 * LANES, 4)))))
        return sums

    def _assembly(self, text: str, constraints: str, *operands: ir.Value) -> ir.Value:
        """Used in pointer of LLVM's x86 intrinsics, whose signatures change between its versions."""
        function_type = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
        return self.b.call(ir.InlineAsm(function_type, text, constraints), operands, attrs=("readnone", "nounwind"))

    def _start_int8_sums(self, header: ir.Value) -> _Sums:
        def start(row: int) -> ir.Value:
            return emit_splat(self.b, self._load(header, ROW_HEADER * row + 4, I32), LANES)

        return {(row, half): cgutils.alloca_once_value(self.b, start(row)) for row, half in self.cells}

    def _add_scaled(self, integer_sums: _Sums, header: ir.Value, scales: list[ir.Value]) -> None:
        b = self.b
        for row, half in self.cells:
            by_column = b.sitofp(integer_sums[row, half], _FLOATS)
            if scales:
                by_column = b.fmul(by_column, scales[half])
            row_scale = emit_splat(b, self._load(header, ROW_HEADER * row, F32), LANES)
            b.store(emit_fma(b, by_column, row_scale, b.load(self.sums[row, half])), self.sums[row, half])

    def _columns(self) -> list[int]:
        """The output column of each lane of a row's two registers."""
        if self.format == formats.BFLOAT16:
            return [*range(0, PANEL, 2), *range(1, PANEL, 2)]
        return list(range(PANEL))

    def _row_pointer(self, out: ir.Value, stride: ir.Value, row: int) -> ir.Value:
        return self.b.inttoptr(self.b.add(out, self.b.mul(stride, I64(row))), ir.VectorType(F32, PANEL).as_pointer())

    def _keep_sums_in(self, out: ir.Value, stride: ir.Value, resume: ir.Value) -> None:
        """For formats whose integer sums fill the registers. Their `out` is aligned."""
        for row, half in self.cells:
            halves = self.b.bitcast(self._row_pointer(out, stride, row), _FLOATS.as_pointer())
            self.sums[row, half] = self.b.gep(halves, [I64(half)])
        with self.b.if_then(self.b.icmp_signed("==", resume, I64(0))):
            for pointer in self.sums.values():
                self.b.store(_FLOATS(None), pointer)

    def _load_sums(self, out: ir.Value, stride: ir.Value) -> None:
        for row, half in self.cells:
            whole = self.b.load(self._row_pointer(out, stride, row), align=4)
            columns = _INTS(self._columns()[half * LANES : (half + 1) * LANES])
            self.b.store(self.b.shuffle_vector(whole, whole, columns), self.sums[row, half])

    def _store_sums(self, out: ir.Value, stride: ir.Value) -> None:
        lanes = ir.VectorType(I32, PANEL)([self._columns().index(column) for column in range(PANEL)])
        for row in range(len(self.cells) // 2):
            whole = self.b.shuffle_vector(self.b.load(self.sums[row, 0]), self.b.load(self.sums[row, 1]), lanes)
            self.b.store(whole, self._row_pointer(out, stride, row), align=4)


@instruction(types.void, *[types.int64] * 12)
def tile(
    builder: ir.IRBuilder,
    format_: ir.Constant,
    num_rows: ir.Value,
    inputs: ir.Value,
    input_stride: ir.Value,  # bytes between blocks
    weights: ir.Value,
    plane_gap: ir.Value,  # bytes between their planes
    num_blocks: ir.Value,
    out: ir.Value,
    out_stride: ir.Value,  # bytes between rows
    resume: ir.Value,  # whether the sums go on from those in `out`
    ahead: ir.Value,  # memory to prefetch meanwhile
    ahead_stride: ir.Value,  # bytes of it for each block
) -> None:
    """Compiled into its caller, since a call for every few blocks would cost a fifth of the time."""
    for count in range(1, MAX_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", num_rows, I64(count))):
            emitter = _TileEmitter(builder, format_.constant, count)
            emitter.emit(
                inputs, input_stride, weights, plane_gap, num_blocks, out, out_stride, resume, ahead, ahead_stride
            )

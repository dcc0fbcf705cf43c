"""Sixteen float32 values as one Numba value, which LLVM maps to the registers that the CPU has.

Every operation is plain IEEE arithmetic in a fixed order, so a value's result does not depend on its lane.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from outrider.devices.cpu.kernels.compiling import inlined
from outrider.devices.cpu.kernels.isa import HAS_AVX2
from outrider.devices.cpu.kernels.native import F32, I8, I16, I32, I64, call_llvm, floats_at, instruction

WIDTH = 16
_FLOATS, _INTS, _LONGS = (ir.VectorType(element, WIDTH) for element in (F32, I32, I64))
Vector = Any  # for annotations: the type exists only inside compiled code


class VectorType(types.Type):
    def __init__(self, is_tally: bool) -> None:
        super().__init__("OutriderTally" if is_tally else "OutriderVector")
        self.is_tally = is_tally


vector, _tally = VectorType(is_tally=False), VectorType(is_tally=True)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, _LONGS if numba_type.is_tally else _FLOATS)


def emit_splat(builder: ir.IRBuilder, value: ir.Value, lanes: int = WIDTH) -> ir.Value:
    empty = ir.VectorType(value.type, lanes)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, I32(0)), empty, ir.VectorType(I32, lanes)(None))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    if HAS_AVX2:
        return call_llvm(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


@lower_cast(types.Number, VectorType)
def _number_to_vector(context: Any, builder: ir.IRBuilder, source: Any, _target: Any, value: ir.Value) -> ir.Value:
    return emit_splat(builder, context.cast(builder, value, source, types.float32))


def _define_operator(python_operator: Any, name: str) -> None:
    type_callable(python_operator)(lambda _: lambda a, b: vector if vector in (a, b) else None)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        operands = (context.cast(builder, *pair, vector) for pair in zip(values, signature.args, strict=True))
        return getattr(builder, name)(*operands)

    for operand_types in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(python_operator, *operand_types)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

splat = instruction(vector, vector)(lambda _builder, value: value)
fma = instruction(vector, vector, vector, vector)(emit_fma)
absolute = instruction(vector, vector)(lambda builder, x: call_llvm(builder, "llvm.fabs.v16f32", _FLOATS, x))


@instruction(vector, vector, vector, vector, vector)
def where_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    return where_less(a, b, b, a)


def _pointer(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, element: ir.Type) -> ir.Value:
    first = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    return builder.bitcast(first, ir.VectorType(element, WIDTH).as_pointer())


@instruction(vector, types.int64, types.int64)
def load(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    return builder.load(_pointer(builder, address, index, F32), align=4)


@instruction(vector, types.int64, types.int64, types.int64)
def load_until(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, end: ir.Value) -> ir.Value:
    """The values from `end` on are not read, and come back as zeros."""
    count = builder.sub(end, index)
    pointer = _pointer(builder, address, index, F32)
    result = cgutils.alloca_once(builder, _FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, partial):
        with whole:
            builder.store(builder.load(pointer, align=4), result)
        with partial:
            mask = builder.icmp_signed("<", _INTS(list(range(WIDTH))), emit_splat(builder, builder.trunc(count, I32)))
            loaded = call_llvm(builder, "llvm.masked.load.v16f32.p0", _FLOATS, pointer, I32(4), mask, _FLOATS(None))
            builder.store(loaded, result)
    return builder.load(result)


@instruction(types.void, types.int64, types.int64, vector)
def store(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, x: ir.Value) -> None:
    builder.store(x, _pointer(builder, address, index, F32), align=4)


@instruction(types.void, types.int64, types.int64, vector)
def store_bfloat16(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, x: ir.Value) -> None:
    """Rounds to nearest, ties to even."""
    bits = builder.bitcast(x, _INTS)
    odd = builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _INTS(0x7FFF))), _INTS(16))
    builder.store(builder.trunc(rounded, ir.VectorType(I16, WIDTH)), _pointer(builder, address, index, I16), align=2)


def _integer_store(element: ir.IntType) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, whole_numbers: ir.Value) -> None:
        narrow = builder.trunc(builder.fptosi(whole_numbers, _INTS), ir.VectorType(element, WIDTH))
        builder.store(narrow, _pointer(builder, address, index, element), align=1)

    return instruction(types.void, types.int64, types.int64, vector)(emit)


store_int8, store_int16 = _integer_store(I8), _integer_store(I16)


@inlined
def copy(source: int, out: int, count: int) -> None:
    whole = count - count % WIDTH
    for index in range(0, whole, WIDTH):
        store(out, index, load(source, index))
    for index in range(whole, count):
        floats_at(out)[index] = floats_at(source)[index]


def _emit_reduction(builder: ir.IRBuilder, x: ir.Value, combine: Any) -> ir.Value:
    while (half := x.type.count // 2) > 0:
        indices = ir.VectorType(I32, half)
        x = combine(*(builder.shuffle_vector(x, x, indices(list(range(at, at + half)))) for at in (0, half)))
    return builder.extract_element(x, I32(0))


@instruction(types.float32, vector)
def total(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduction(builder, x, builder.fadd)


@instruction(types.float32, vector)
def largest(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduction(builder, x, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def _emit_partners(builder: ir.IRBuilder, x: ir.Value, bit: int) -> ir.Value:
    return builder.shuffle_vector(x, x, _INTS([lane ^ bit for lane in range(WIDTH)]))


@instruction(vector, vector, types.int64)
def partners(builder: ir.IRBuilder, x: ir.Value, bit: ir.Constant) -> ir.Value:
    """Swaps the lanes whose numbers differ in `bit`."""
    return _emit_partners(builder, x, bit.constant)


lane = instruction(types.float32, vector, types.int32)(lambda builder, x, index: builder.extract_element(x, index))


@instruction(vector, vector)
def hadamard(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Multiplies by Sylvester's 16 by 16 matrix of ones and minus ones."""
    for bit in (1, 2, 4, 8):
        signs = _FLOATS([-1.0 if lane & bit else 1.0 for lane in range(WIDTH)])
        x = emit_fma(builder, x, signs, _emit_partners(builder, x, bit))
    return x


# A tally adds values from [0, 1] in fixed point. Unlike a float sum, it is the same in any order.
_TALLY_UNIT = 2.0**30
new_tally = instruction(_tally)(lambda _builder: _LONGS(None))


@instruction(_tally, _tally, vector)
def add_to_tally(builder: ir.IRBuilder, tally: ir.Value, x: ir.Value) -> ir.Value:
    units = builder.fptosi(emit_fma(builder, x, _FLOATS(_TALLY_UNIT), _FLOATS(0.5)), _INTS)
    return builder.add(tally, builder.zext(units, _LONGS))


@instruction(types.float32, _tally)
def tally_total(builder: ir.IRBuilder, tally: ir.Value) -> ir.Value:
    return builder.fdiv(builder.sitofp(_emit_reduction(builder, tally, builder.add), F32), F32(_TALLY_UNIT))


@inlined
def nearest_whole(x: Vector) -> Vector:
    """For |x| below 2**22, where adding 1.5 * 2**23 leaves no bits for a fraction."""
    return (x + 12582912.0) - 12582912.0


@instruction(vector, vector)
def _power_of_two(builder: ir.IRBuilder, exponent: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.add(builder.fptosi(exponent, _INTS), _INTS(127)), _INTS(23)), _FLOATS)


_LN2_HIGH = 355 / 512  # few enough bits that multiples of it are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)


@inlined
def exp(x: Vector) -> Vector:
    """Exactly 0 below -87, so a masked score adds nothing to a sum."""
    clamped = where_less(87.0, x, 87.0, maximum(x, splat(-87.0)))
    twos = nearest_whole(clamped * _LOG2_E)
    rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, clamped))
    series = fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 1 / 2), rest, 1.0), rest, 1.0)
    return where_less(x, -87.0, 0.0, series * _power_of_two(twos))


@inlined
def tanh(x: Vector) -> Vector:
    """The quotient cancels near zero, where the series is accurate."""
    square = x * x
    series = x * fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1.0)
    return where_less(square, 0.04, series, 1.0 - 2.0 / (exp(x + x) + 1.0))

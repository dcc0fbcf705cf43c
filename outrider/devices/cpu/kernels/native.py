"""Raw memory, calls and atomics for Numba code."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from outrider.devices.cpu.kernels.isa import HAS_AVX2, ISA

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from Numba code.

    Arguments are cast to `parameters`, and an integer known at compile time arrives as an `ir.Constant`.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], parameters, strict=True)
            value = emit(builder, *(context.cast(builder, *argument) for argument in given))
            return context.get_dummy_value() if result is types.void else value

        def typer(_context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), lower

        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return decorate


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _pointer_to(element: Any, llvm_element: ir.Type) -> Any:
    return instruction(types.CPointer(element), types.int64)(
        lambda builder, address: builder.inttoptr(address, llvm_element.as_pointer())
    )


floats_at = _pointer_to(types.float32, F32)
shorts_at = _pointer_to(types.int16, I16)
words_at = _pointer_to(types.int32, I32)
longs_at = _pointer_to(types.int64, I64)


@instruction(types.voidptr, types.int64)
def pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I8.as_pointer())


@instruction(types.void, *[types.int64] * 5)
def call_kernel(builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> None:
    """Calls the C function at an address with four integers."""
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer()), values)


@instruction(types.int64, types.int64)
def atomic_increment(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), I64(1), "acq_rel")


@instruction(types.int64, types.int64)
def atomic_read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", align=8)


@instruction(types.void)
def pause(builder: ir.IRBuilder) -> None:
    if HAS_AVX2:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def yield_core(builder: ir.IRBuilder) -> None:
    call_llvm(builder, "sched_yield", I32)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Any address is safe."""
    line = builder.inttoptr(address, I8.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(ISA.prefetch_locality), I32(1))

"""A block of integer products on AVX2, written out instruction by instruction.

The sums of six rows fill the registers, and LLVM's own order for an unrolled block spills them.
"""

from llvmlite import ir
from numba.core import cgutils

from outrider.devices.cpu.kernels import formats
from outrider.devices.cpu.kernels.formats import BLOCK_HEADER, LINE, ROW_HEADER
from outrider.devices.cpu.kernels.native import F32, I32, I64

_INTS, _FLOATS = ir.VectorType(I32, 8), ir.VectorType(F32, 8)
_PLANES = ("($1)", "($1,$2)", "($1,$2,2)", "($1,$3)")  # from an address, the gap, and three times the gap
_Sums = dict[tuple[int, int], ir.Value]  # by row, and half of the panel


class Avx2Block:
    def __init__(
        self,
        builder: ir.IRBuilder,
        format_: int,
        num_rows: int,
        inputs: ir.Value,
        weights: ir.Value,
        gap: ir.Value,
        ahead: ir.Value,
        ahead_bytes: ir.Value,  # to prefetch meanwhile, of each plane
    ) -> None:
        self._b = builder
        self._format = format_
        self._num_steps = formats.BLOCK_VALUES[format_] // formats.VALUES_PER_STEP[format_]
        self._cells = [(row, half) for row in range(num_rows) for half in range(2)]
        self._inputs, self._weights = inputs, weights
        self._gaps = gap, builder.mul(gap, I64(3))
        num_lines = self._num_steps // len(_PLANES) + (self._format in formats.INT8_FORMATS)
        self._ahead, self._num_prefetches = ahead, num_lines * len(_PLANES)
        self._ahead_stride = builder.udiv(builder.add(ahead_bytes, I64(num_lines - 1)), I64(num_lines))

    def scales(self) -> list[ir.Value]:
        """Of each half's columns, if the block has any."""
        if self._format == formats.INT16_DOT:
            return []
        end = self._num_steps // len(_PLANES) * LINE
        loads = (
            f"vmovups {end}{low}, ${{0:x}}; vinsertf128 $$1, {end}{high}, $0, $0"
            for low, high in (_PLANES[:2], _PLANES[2:])
        )
        return [self._emit(text, "=x,r,r,r", self._weights, *self._gaps, result=_FLOATS) for text in loads]

    def sums(self) -> _Sums:
        if self._format == formats.INT16_DOT:
            return self._add_products({}, range(self._num_steps), "vpmaddwd", "vpaddd")
        return self._int8_sums(formats.RUN_STEPS[self._format])

    def _int8_sums(self, run_steps: int) -> _Sums:
        """Each run is summed in 16 bits, which may wrap on the way: quantizing made sure that the results fit."""
        b = self._b
        spilled = cgutils.alloca_once(b, _INTS, size=1 + len(self._cells))  # for ones, and the sums of earlier runs
        b.store(_INTS(0x10001), spilled)
        for run, first in enumerate(range(0, self._num_steps, run_steps)):
            sums = {(row, half): self._broadcast(ROW_HEADER * row + 4 + 4 * run) for row, half in self._cells}
            self._add_products(sums, range(first, first + run_steps), "vpmaddubsw", "vpaddw")
            for index, cell in enumerate(self._cells, 1):
                lines = ["vpmaddwd ($2), $1, $0"]
                if run:
                    lines.append(f"vpaddd {32 * index}($2), $0, $0")
                if first + run_steps < self._num_steps:
                    lines.append(f"vmovdqa $0, {32 * index}($2)")
                sums[cell] = self._emit("; ".join(lines), "=x,x,r,~{memory}", sums[cell], spilled)
        return sums

    def _add_products(self, sums: _Sums, steps: range, multiply: str, add: str) -> _Sums:
        for step in steps:
            first, end = (at * self._num_prefetches // self._num_steps for at in (step, step + 1))
            for index in range(first, end):
                self._prefetch(_PLANES[index % len(_PLANES)])
            line, plane = divmod(step, len(_PLANES))
            loads = (f"vmovdqu {line * LINE + at}{_PLANES[plane]}, $0" for at in (0, 32))
            halves = [self._emit(text, "=x,r,r,r", self._weights, *self._gaps) for text in loads]
            for row in range(len(self._cells) // 2):
                value = self._broadcast(BLOCK_HEADER + 4 * (row * self._num_steps + step))
                # Both products come before either sum, which suits Zen's two schedulers.
                products = [self._combine(multiply, half, value) for half in halves]
                for half, product in enumerate(products):
                    sums[row, half] = self._combine(add, sums[row, half], product) if (row, half) in sums else product
        return sums

    def _prefetch(self, plane: str) -> None:
        text = f"prefetcht1 {plane}" + ("; add $4, $0" if plane == _PLANES[-1] else "")
        self._ahead = self._emit(text, "=r,0,r,r,r,~{flags}", self._ahead, *self._gaps, self._ahead_stride, result=I64)

    def _broadcast(self, offset: int) -> ir.Value:
        return self._emit(f"vpbroadcastd {offset}($1), $0", "=x,r", self._inputs)

    def _combine(self, name: str, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._emit(f"{name} $2, $1, $0", "=x,x,x", a, b)

    def _emit(self, text: str, constraints: str, *operands: ir.Value, result: ir.Type = _INTS) -> ir.Value:
        function_type = ir.FunctionType(result, [operand.type for operand in operands])
        return self._b.asm(function_type, text, constraints, operands, side_effect=True)  # which keeps the order

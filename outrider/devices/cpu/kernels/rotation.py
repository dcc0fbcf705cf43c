"""RoPE for the first part of each attention head, in place. Attention rotates whole heads by itself."""

from numba import carray

from outrider.devices.cpu.kernels.compiling import Kernel, record
from outrider.devices.cpu.kernels.native import floats_at, longs_at, pointer

_ARGUMENTS = record(
    "rows "  # address of the row count
    "positions heads stride num_heads head_size "
    "rotations num_rotated"  # [position][cosines, sines], and its width
)


def _rotate(address: int, task: int, num_tasks: int, _scratch: int) -> None:
    op = carray(pointer(address), 1, _ARGUMENTS)[0]
    half = op.num_rotated // 2
    for row in range(task, longs_at(op.rows)[0], num_tasks):
        angles = floats_at(op.rotations + 4 * op.num_rotated * longs_at(op.positions)[row])
        for head in range(op.num_heads):
            values = floats_at(op.heads + row * op.stride + 4 * head * op.head_size)
            for index in range(half):
                low, high, cosine, sine = values[index], values[half + index], angles[index], angles[half + index]
                values[index], values[half + index] = low * cosine - high * sine, high * cosine + low * sine


ROTATE = Kernel(_rotate, _ARGUMENTS)

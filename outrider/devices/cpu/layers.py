"""Linear layers, norms and activations as torch modules. A fused pass reuses their kernel calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outrider.devices.cpu.kernels import rowwise
from outrider.devices.cpu.kernels.formats import MAX_BLOCK_VALUES, packed_input_bytes, round_up
from outrider.devices.cpu.kernels.isa import PANEL
from outrider.devices.cpu.kernels.linear import SCRATCH_BYTES, linear_kernel
from outrider.devices.cpu.kernels.program import Call, Program, ThreadPool
from outrider.devices.cpu.memory import Arena
from outrider.devices.cpu.weights import pack_panels

_MIN_PARALLEL_WORK = 1 << 20  # weight bytes times rows; for less, waking a thread costs more than it saves
_MIN_PARALLEL_VALUES = 1 << 17
_MIN_TASK_BYTES = 1 << 19


def padded_floats(values: Tensor, length: int) -> np.ndarray:
    return np.pad(values.detach().float().numpy(), (0, length - len(values)))


def as_rows(x: Tensor) -> Tensor:
    """[..., width] -> [rows, width] with each row contiguous, copied only if it must be."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def rowwise_call(pool: ThreadPool, function: int, width: int, **arguments: Any) -> Call:
    arguments = {"format": rowwise.UNPACKED, "num_pieces": 1} | arguments
    scratch_bytes = 4 * round_up(width, MAX_BLOCK_VALUES)
    return Call(rowwise.ROWWISE, pool.num_threads, scratch_bytes, function=function, width=width, **arguments)


class Rowwise(nn.Module):
    """A norm or an activation."""

    def __init__(self, pool: ThreadPool, function: int, **arguments: Any) -> None:
        super().__init__()
        self._pool = pool
        self._function = function
        self._arguments = arguments
        self.weight = torch.empty(0, dtype=torch.float32)  # some HF models read their dtype from it
        self._num_rows = np.zeros(1, np.int64)
        self._programs: dict[int, Program] = {}

    def call(self, width: int, **arguments: Any) -> Call:
        return rowwise_call(self._pool, self._function, width, **self._arguments, **arguments)

    def forward(self, x: Tensor) -> Tensor:
        rows, width = as_rows(x), x.shape[-1]
        if width not in self._programs:
            self._programs[width] = Program([self.call(width, rows=self._num_rows, out_stride=4 * width)])
        program, out = self._programs[width], torch.empty(x.shape, dtype=torch.float32)
        self._num_rows[0] = len(rows)
        program.calls[0].update(source=rows.data_ptr(), source_stride=4 * rows.stride(0), out=out.data_ptr())
        self._pool.run(program, serial=rows.numel() < _MIN_PARALLEL_VALUES)
        return out


class Linear(nn.Module):
    def __init__(self, pool: ThreadPool, format_: int, weight: Tensor, bias: Tensor | None, arena: Arena) -> None:
        super().__init__()
        self.pool = pool
        self.format = format_
        self.panels, self.scales = pack_panels(weight, format_, arena)
        self._arena = arena  # the panels may point into it
        self.out_features, self.in_features = weight.shape
        self.padded_width = self.panels.shape[1] * PANEL
        self.padded_bias = None if bias is None else padded_floats(bias, self.padded_width)
        self.weight = torch.empty(0, dtype=torch.float32)  # some HF models read their dtype from it
        self._num_rows = np.zeros(1, np.int64)
        packing = rowwise_call(pool, rowwise.COPY, self.in_features, rows=self._num_rows, format=format_)
        matmul = linear_call([self], rows=self._num_rows, out_stride=4 * self.padded_width)
        self._program = Program([packing, matmul])

    def forward(self, x: Tensor) -> Tensor:
        rows = as_rows(x)
        inputs = torch.empty(packed_input_bytes(len(rows), self.in_features), dtype=torch.uint8)
        out = torch.empty((*x.shape[:-1], self.padded_width), dtype=torch.float32)
        packing, matmul = self._program.calls
        self._num_rows[0] = len(rows)
        packing.update(source=rows.data_ptr(), source_stride=4 * rows.stride(0), out=inputs.data_ptr())
        matmul.update(inputs=inputs.data_ptr(), out=out.data_ptr())
        self.pool.run(self._program, serial=len(rows) * self.panels.nbytes < _MIN_PARALLEL_WORK)
        return out if self.padded_width == self.out_features else out[..., : self.out_features].contiguous()


def linear_call(layers: Sequence[Linear], **arguments: Any) -> Call:
    """Layers that share an input, as one matmul. Their outputs lie side by side, each at its padded width."""
    first = layers[0]
    panels = np.concatenate([x.panels.ctypes.data + x.panels.strides[1] * np.arange(x.panels.shape[1]) for x in layers])
    min_task_panels = -(-_MIN_TASK_BYTES // first.panels[:, 0].nbytes)
    task_starts = _split_into_tasks(len(panels), min_task_panels, first.pool.num_threads)
    if any(layer.padded_bias is not None for layer in layers):
        biases = (np.zeros(x.padded_width, np.float32) if x.padded_bias is None else x.padded_bias for x in layers)
        arguments["bias"] = np.concatenate(list(biases))
    if scales := [layer.scales for layer in layers if layer.scales is not None]:
        arguments["scales"] = np.concatenate(scales)
    return Call(
        linear_kernel(first.format),
        num_tasks=len(task_starts) - 1,
        scratch_bytes=SCRATCH_BYTES,
        num_blocks=first.panels.shape[2],
        panels=np.append(panels, panels[-1]),
        plane_gaps=np.concatenate([np.full(x.panels.shape[1], x.panels.strides[0]) for x in layers]),
        task_starts=np.array(task_starts, np.int64),
        **arguments,
    )


def _split_into_tasks(count: int, min_size: int, num_threads: int) -> list[int]:
    """Long tasks first and short ones last, so threads finish together even if one is held up."""
    starts = [0]
    while (rest := count - starts[-1]) > 0:
        share = rest if rest < 2 * min_size * num_threads else rest // 2
        base = starts[-1]
        starts += sorted({base + share * (thread + 1) // num_threads for thread in range(num_threads)} - {base})
    return starts

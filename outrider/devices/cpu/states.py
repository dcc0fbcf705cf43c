"""The states of recurrent layers."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.devices.cpu.kernels import scan
from outrider.devices.cpu.kernels.formats import round_up
from outrider.devices.cpu.kernels.program import Call, Program, ThreadPool
from outrider.devices.cpu.kernels.vector import WIDTH
from outrider.devices.cpu.layers import as_rows
from outrider.devices.cpu.memory import zero_pages
from outrider.models.batch import FlatBatch
from outrider.models.recurrence import Recurrence
from outrider.protocol.messages import MAX_UNVERIFIED

_KINDS = {
    "conv": scan.CONV,
    "conv_silu": scan.CONV_SILU,
    "selective": scan.SELECTIVE,
    "scalar_decay": scan.SCALAR_DECAY,
    "delta": scan.DELTA,
}
_TASKS_PER_THREAD = 2
_MIN_PARALLEL_WORK = 1 << 19  # state bytes times tokens


def state_bytes(recurrence: Recurrence) -> int:
    padded_head_size = round_up(recurrence.num_channels // recurrence.num_heads, WIDTH)
    return 4 * recurrence.num_heads * padded_head_size * recurrence.depth


def _unit_parameters(recurrence: Recurrence) -> np.ndarray:
    """[units, parameters of a channel, lanes]"""
    heads = recurrence.parameters.unflatten(0, (recurrence.num_heads, -1))
    padded = pad(heads, (0, 0, 0, -heads.shape[1] % WIDTH))
    return padded.reshape(-1, WIDTH, heads.shape[2]).transpose(1, 2).contiguous().numpy()


class CpuStates:
    def __init__(self, pool: ThreadPool, recurrences: Sequence[Recurrence], num_slots: int) -> None:
        self.recurrences = recurrences
        self._pool = pool
        self._state_offsets = [0, *itertools.accumulate(map(state_bytes, recurrences))]
        self._log_offsets = [0, *itertools.accumulate(4 * recurrence.input_width for recurrence in recurrences)]
        self.slots = zero_pages(num_slots * self._state_offsets[-1]).reshape(num_slots, -1)
        self._logs = zero_pages(num_slots * MAX_UNVERIFIED * self._log_offsets[-1]).reshape(num_slots, -1)
        self._parameters = [_unit_parameters(recurrence) for recurrence in recurrences]
        self._batch = np.zeros(1, scan.BATCH)
        self._batch_arrays: list[np.ndarray] = []  # kept alive while `_batch` holds their addresses
        self._programs = [Program(self.calls(index)) for index in range(len(recurrences))]

    def calls(self, index: int, **arguments: Any) -> list[Call]:
        recurrence, parameters = self.recurrences[index], self._parameters[index]
        arguments |= {
            "batch": self._batch,
            "kind": _KINDS[recurrence.kind],
            "num_heads": recurrence.num_heads,
            "num_groups": recurrence.num_groups,
            "head_size": recurrence.num_channels // recurrence.num_heads,
            "depth": recurrence.depth,
            "parameters": parameters,
            "parameter_bytes": parameters[0].nbytes,
            "state_offset": self._state_offsets[index],
            "log_offset": self._log_offsets[index],
            "log_stride": self._log_offsets[-1],
            "input_width": recurrence.input_width,
            "min_step": recurrence.step_limits[0],
            "max_step": recurrence.step_limits[1],
        }
        scratch_bytes, num_threads = scan.VECTOR_BYTES * (1 + recurrence.depth), self._pool.num_threads
        return [
            Call(scan.SCAN, _TASKS_PER_THREAD * num_threads, scratch_bytes, **arguments),
            Call(scan.LOG, num_threads, 0, **arguments),
        ]

    def begin(self, batch: FlatBatch) -> None:
        records, first_token, self._batch_arrays = [], 0, []
        for seq in batch.seqs:
            update = seq.checked_state()
            saves = np.array([(position, self.slots[slot].ctypes.data) for position, slot in update.saves], np.int64)
            source = 0 if update.source is None else self.slots[update.source].ctypes.data
            slot, log = self.slots[update.slot].ctypes.data, self._logs[update.slot].ctypes.data
            state = source, update.position, slot, update.verified, log
            records.append((first_token, seq.first_slot, seq.num_slots, *state, saves.ctypes.data, len(saves)))
            self._batch_arrays.append(saves)
            first_token += len(seq.tokens)
        self._batch_arrays.append(np.array(records, scan.SEQUENCE))
        self._batch[0] = (len(records), self._batch_arrays[-1].ctypes.data)

    def scan(self, index: int, inputs: Tensor) -> Tensor:
        recurrence, rows = self.recurrences[index], as_rows(inputs)
        assert rows.shape[1] == recurrence.input_width
        out = torch.empty((len(rows), recurrence.num_channels), dtype=torch.float32)
        for call in self._programs[index].calls:
            call.update(
                inputs=rows.data_ptr(),
                input_stride=4 * rows.stride(0),
                out=out.data_ptr(),
                out_stride=4 * out.stride(0),
            )
        self._pool.run(self._programs[index], serial=len(rows) * state_bytes(recurrence) < _MIN_PARALLEL_WORK)
        return out

"""The states of recurrent layers."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from outrider.devices.cuda.kernels import scan
from outrider.devices.cuda.kernels.common import launch
from outrider.devices.cuda.layers import as_rows, floats_on
from outrider.devices.cuda.tables import Table
from outrider.models.batch import FlatBatch
from outrider.models.recurrence import Recurrence
from outrider.protocol.messages import MAX_UNVERIFIED

_MAX_PARALLEL = 32  # requests
_CELLS_PER_PROGRAM, _MAX_CHANNELS, _LOG_BLOCK = 2048, 256, 1024


def state_bytes(recurrence: Recurrence) -> int:
    return 4 * recurrence.num_channels * recurrence.depth


class CudaStates:
    def __init__(self, device: torch.device, recurrences: Sequence[Recurrence], num_slots: int) -> None:
        self.recurrences = recurrences
        self.table = Table(device)
        self._parameters = [floats_on(device, each.parameters.T) for each in recurrences]
        floats = self._parameters[0].new_empty
        self._states = [floats((num_slots, each.depth, each.num_channels)) for each in recurrences]
        self._logs = [floats((num_slots, MAX_UNVERIFIED, each.input_width)) for each in recurrences]

    def begin(self, batch: FlatBatch) -> None:
        requests: list[int] = []
        saves: list[int] = []
        read: set[int | None] = set()
        written: set[int | None] = set()
        saves_start = scan.HEADER.value + scan.REQUEST_FIELDS.value * len(batch.seqs)
        first_row, num_parallel = 0, _MAX_PARALLEL
        for seq in batch.seqs:
            use, first, end = seq.checked_state(), seq.first_slot, seq.num_slots
            own = [*use.saves, (use.verified, use.slot)]
            targets = {slot for _, slot in own}
            if use.source in written or targets & read or targets & written:
                num_parallel = 1  # a slot changes hands within this pass, so the order of its requests matters
            read.add(use.source)
            written |= targets
            source = -1 if use.source is None else use.source
            requests += (first_row, first, end, source, use.position, use.slot, use.verified)
            requests += (saves_start + len(saves), len(own))
            saves += (number for save in own for number in save)
            first_row += len(seq.tokens)
        self.table.write([len(batch.seqs), num_parallel, *requests, *saves])

    def scan(self, index: int, inputs: Tensor) -> Tensor:
        recurrence, rows, logs, table = self.recurrences[index], as_rows(inputs), self._logs[index], self.table.words
        width, num_heads = recurrence.input_width, recurrence.num_heads
        assert rows.shape[1] == width
        size, depth = recurrence.num_channels // num_heads, triton.next_power_of_2(recurrence.depth)
        channels = max(1, min(_MAX_CHANNELS, _CELLS_PER_PROGRAM // depth, triton.next_power_of_2(size)))
        out, num_parallel = rows.new_empty((len(rows), recurrence.num_channels)), min(len(rows), _MAX_PARALLEL)
        tensors = (rows, self._parameters[index], self._states[index], logs, table, out)
        shape = (recurrence.kind, num_heads, recurrence.num_groups, size, recurrence.depth, width, channels, depth)
        grid = (num_parallel, num_heads, triton.cdiv(size, channels))
        launch(scan.walk, grid, *tensors, *map(float, recurrence.step_limits), *shape)
        launch(scan.log, (num_parallel, triton.cdiv(width, _LOG_BLOCK)), rows, logs, table, width, _LOG_BLOCK)
        return out

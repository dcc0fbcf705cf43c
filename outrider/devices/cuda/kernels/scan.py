"""Convolutions and scans. A program keeps the state of some of a head's channels in registers, and walks the rows.

The table of a pass is int32: the number of requests, how many may run side by side, and then REQUEST_FIELDS for each:
its first row, its first and end position, the slot to start from or -1 and the position there, the slot to leave and
the position there, and where its saves start and how many they are. A save is a position and a slot.
"""

import triton
import triton.language as tl

from outrider.devices.cuda.kernels.common import either, sigmoid
from outrider.protocol.messages import MAX_UNVERIFIED

HEADER, REQUEST_FIELDS = tl.constexpr(2), tl.constexpr(9)
_LOG_ROWS = tl.constexpr(MAX_UNVERIFIED)


@triton.jit
def walk(
    inputs: tl.tensor,
    parameters: tl.tensor,
    states: tl.tensor,
    logs: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    KIND: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
) -> None:
    """Replays the logged rows that were accepted, then reads the new ones. Unverified rows change no stored state."""
    WIDTH: tl.constexpr = NUM_HEADS * SIZE
    head, in_head = tl.program_id(1), tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    channels, has_channel = head * SIZE + in_head, in_head < SIZE
    levels = tl.arange(0, PADDED_DEPTH)[:, None]
    has_level = levels < DEPTH
    cells, has_cell = levels * WIDTH + channels[None, :], has_level & has_channel[None, :]
    own = parameters + channels  # [parameters of a channel, channels]
    stride = tl.minimum(tl.load(table + 1), tl.num_programs(0))
    for index in range(tl.program_id(0), tl.where(tl.program_id(0) < stride, tl.load(table), 0), stride):
        request = table + HEADER + REQUEST_FIELDS * index
        first_row, first, end = tl.load(request), tl.load(request + 1), tl.load(request + 2)
        source, start = tl.load(request + 3).to(tl.int64), tl.load(request + 4)
        slot, verified = tl.load(request + 5).to(tl.int64), tl.load(request + 6)
        saves, num_saves = table + tl.load(request + 7), tl.load(request + 8)
        state = tl.full((PADDED_DEPTH, CHANNELS), 0.0, tl.float32)
        if source >= 0:
            state = tl.load(states + source * DEPTH * WIDTH + cells, has_cell, 0.0)
        tl.debug_barrier()
        if (verified == start) & (slot != source):
            tl.store(states + slot * DEPTH * WIDTH + cells, state, has_cell)
        for position in range(start, end):
            row = (first_row + position - first).to(tl.int64)
            logged = logs + (slot * _LOG_ROWS + position - start) * INPUT_WIDTH
            given = either(position >= first, inputs + row * INPUT_WIDTH, logged)
            x = tl.load(given + channels, has_channel, 0.0)
            if KIND == "conv" or KIND == "conv_silu":  # the state is a ring of the last inputs
                taps = (levels + DEPTH - position % DEPTH) % DEPTH
                y = tl.sum(tl.load(own[None, :] + (1 + taps) * WIDTH, has_cell, 0.0) * state, 0)
                y += tl.load(own, has_channel, 0.0) + tl.load(own + (1 + DEPTH) * WIDTH, has_channel, 0.0) * x
                state = tl.where(levels == position % DEPTH, x[None, :], state)
                if KIND == "conv_silu":
                    y *= sigmoid(y)
            elif KIND == "selective":
                step = _softplus(tl.load(given + WIDTH + channels, has_channel, 0.0))
                decay = tl.exp(tl.load(parameters + WIDTH + cells, has_cell, 0.0) * step[None, :])
                state = state * decay + tl.load(given + 2 * WIDTH + levels, has_level, 0.0) * (step * x)[None, :]
                y = tl.sum(state * tl.load(given + 2 * WIDTH + DEPTH + levels, has_level, 0.0), 0)
                y += tl.load(own, has_channel, 0.0) * x
            else:
                keys = given + WIDTH + head // (NUM_HEADS // NUM_GROUPS) * DEPTH + levels
                key, query = tl.load(keys, has_level, 0.0), tl.load(keys + NUM_GROUPS * DEPTH, has_level, 0.0)
                scalars = given + WIDTH + 2 * NUM_GROUPS * DEPTH + head
                leading, second = tl.load(own, has_channel, 0.0), tl.load(own + WIDTH, has_channel, 0.0)
                if KIND == "scalar_decay":
                    step = _softplus(tl.load(own + 2 * WIDTH, has_channel, 0.0) + tl.load(scalars))
                    step = tl.minimum(tl.maximum(step, min_step), max_step)
                    state = state * tl.exp(second * step)[None, :] + key * (step * x)[None, :]
                    y = tl.sum(state * query, 0) + leading * x
                else:
                    state *= tl.exp(leading * _softplus(second + tl.load(scalars)))[None, :]
                    state += key * ((x - tl.sum(state * key, 0)) * sigmoid(tl.load(scalars + NUM_HEADS)))[None, :]
                    y = tl.sum(state * query, 0)
            if position >= first:
                tl.store(out + row * WIDTH + channels, y, has_channel)
            for save in range(num_saves):
                if tl.load(saves + 2 * save) == position + 1:
                    copy = tl.load(saves + 2 * save + 1).to(tl.int64)
                    tl.store(states + copy * DEPTH * WIDTH + cells, state, has_cell)
        tl.debug_barrier()


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what rounding 1 + t loses of a small t."""
    t = tl.exp(-tl.abs(x))
    rounded = (1.0 + t) - 1.0
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, t, tl.log(1.0 + t) * t / tl.maximum(rounded, 1e-30))


@triton.jit
def log(inputs: tl.tensor, logs: tl.tensor, table: tl.tensor, INPUT_WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Keeps the inputs of unverified rows. It follows `walk`, which reads the entries that this overwrites."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < INPUT_WIDTH
    for index in range(tl.program_id(0), tl.load(table), tl.num_programs(0)):
        request = table + HEADER + REQUEST_FIELDS * index
        first_row, first = tl.load(request).to(tl.int64), tl.load(request + 1)
        slot, verified = tl.load(request + 5).to(tl.int64), tl.load(request + 6)
        for position in range(tl.maximum(first, verified), tl.load(request + 2)):
            x = tl.load(inputs + (first_row + position - first) * INPUT_WIDTH + columns, inside)
            tl.store(logs + (slot * _LOG_ROWS + position - verified) * INPUT_WIDTH + columns, x, inside)

"""Convolutions and scans. A unit is one vector of a head's channels, and no unit depends on another.

A unit's state is `depth` vectors, so it stays in the nearest cache while the unit goes through its tokens.
"""

from typing import Any

from numba import carray

from outrider.devices.cpu.kernels.compiling import Kernel, inlined, record
from outrider.devices.cpu.kernels.formats import divide_up
from outrider.devices.cpu.kernels.native import floats_at, longs_at, pointer
from outrider.devices.cpu.kernels.vector import (
    WIDTH,
    Vector,
    absolute,
    copy,
    exp,
    fma,
    load,
    load_until,
    maximum,
    splat,
    store,
    where_less,
)

CONV, CONV_SILU, SELECTIVE, SCALAR_DECAY, DELTA = range(5)
VECTOR_BYTES = 4 * WIDTH

SEQUENCE = record(
    "first_token first_position end_position "
    "source position "  # address of the states to start from, or 0 for zeros, and their position
    "slot verified "  # address of the states to write, and their position
    "log "  # address of the inputs of unverified tokens
    "saves num_saves"  # pairs of a position and the address of a copy to make there
)
BATCH = record("num_sequences sequences")
_ARGUMENTS = record(
    "batch kind num_heads num_groups head_size depth "
    "parameters parameter_bytes "  # vectors of each unit
    "state_offset log_offset log_stride "
    "inputs input_stride input_width out out_stride",
    floats="min_step max_step",
)


def _scan(address: int, task: int, num_tasks: int, scratch: int) -> None:
    op = carray(pointer(address), 1, _ARGUMENTS)[0]
    batch = carray(pointer(op.batch), 1, BATCH)[0]
    num_units = op.num_heads * divide_up(op.head_size, WIDTH)
    for index in range(batch.num_sequences):
        sequence = carray(pointer(batch.sequences), batch.num_sequences, SEQUENCE)[index]
        for unit in range(task * num_units // num_tasks, (task + 1) * num_units // num_tasks):
            _scan_unit(op, sequence, unit, scratch)


@inlined
def _scan_unit(op: Any, sequence: Any, unit: int, scratch: int) -> None:
    """Replays the logged tokens that were accepted, then scans the new ones. Unverified ones change only a copy."""
    head, vector = divmod(unit, divide_up(op.head_size, WIDTH))
    channel, count = head * op.head_size + vector * WIDTH, min(WIDTH, op.head_size - vector * WIDTH)
    group = head // (op.num_heads // op.num_groups)
    parameters = op.parameters + unit * op.parameter_bytes
    size = op.depth * WIDTH
    offset = op.state_offset + 4 * size * unit
    state = sequence.slot + offset
    if not sequence.source:
        for index in range(0, size, WIDTH):
            store(state, index, splat(0.0))
    elif sequence.source != sequence.slot:
        copy(sequence.source + offset, state, size)
    for position in range(sequence.position, sequence.end_position):
        if position == sequence.verified:
            copy(state, scratch + VECTOR_BYTES, size)
            state = scratch + VECTOR_BYTES
        row = sequence.first_token + position - sequence.first_position
        is_new = position >= sequence.first_position
        if is_new:
            inputs = op.inputs + row * op.input_stride
        else:
            inputs = sequence.log + op.log_offset + (position - sequence.position) * op.log_stride
        x = load_until(inputs + 4 * channel, 0, count)
        if op.kind <= CONV_SILU:
            y = _convolve(op, parameters, state, x)
        elif op.kind == SELECTIVE:
            y = _selective(op, parameters, state, x, inputs + 4 * op.head_size, channel, count)
        else:
            y = _by_head(op, parameters, state, x, inputs + 4 * op.num_heads * op.head_size, head, group)
        if is_new:
            store(scratch, 0, y)
            copy(scratch, op.out + row * op.out_stride + 4 * channel, count)
        for save in range(sequence.num_saves):
            if longs_at(sequence.saves)[2 * save] == position + 1:
                copy(state, longs_at(sequence.saves)[2 * save + 1] + offset, size)


@inlined
def _convolve(op: Any, parameters: int, state: int, x: Vector) -> Vector:
    """The state is the last inputs, oldest first."""
    y = load(parameters, 0)
    for index in range(op.depth):
        y = fma(load(parameters, (1 + index) * WIDTH), load(state, index * WIDTH), y)
        store(state, index * WIDTH, load(state, (index + 1) * WIDTH) if index + 1 < op.depth else x)
    y = fma(load(parameters, (1 + op.depth) * WIDTH), x, y)
    return y / (1.0 + exp(0.0 - y)) if op.kind == CONV_SILU else y


@inlined
def _selective(op: Any, parameters: int, state: int, x: Vector, rest: int, channel: int, count: int) -> Vector:
    step = _softplus(load_until(rest + 4 * channel, 0, count))
    b_and_c, depth = floats_at(rest + 4 * op.head_size), op.depth
    y, stepped = load(parameters, 0) * x, step * x
    for n in range(depth):
        decay = exp(load(parameters, (1 + n) * WIDTH) * step)
        y = fma(_update(state, n, decay, b_and_c[n], stepped), b_and_c[depth + n], y)
    return y


@inlined
def _by_head(op: Any, parameters: int, state: int, x: Vector, rest: int, head: int, group: int) -> Vector:
    """The kinds with one decay for a whole head. They differ only in what they write to the state."""
    depth = op.depth
    keys, queries = rest + 4 * depth * group, rest + 4 * depth * (op.num_groups + group)
    scalars = floats_at(rest + 8 * depth * op.num_groups)
    if op.kind == SCALAR_DECAY:
        step = maximum(_softplus(load(parameters, 2 * WIDTH) + scalars[head]), splat(op.min_step))
        step = where_less(op.max_step, step, op.max_step, step)
        decay, written, skipped = exp(load(parameters, WIDTH) * step), step * x, load(parameters, 0) * x
    else:
        decay = exp(load(parameters, 0) * _softplus(load(parameters, WIDTH) + scalars[head]))
        recalled = splat(0.0)
        for n in range(depth):
            recalled = fma(load(state, n * WIDTH), floats_at(keys)[n], recalled)
        written = (x - decay * recalled) / (1.0 + exp(0.0 - splat(scalars[op.num_heads + head])))
        skipped = splat(0.0)
    return skipped + _write_and_read(state, depth, decay, written, keys, queries)


@inlined
def _write_and_read(state: int, depth: int, decay: Vector, written: Vector, keys: int, queries: int) -> Vector:
    """Two sums, so that one addition need not wait for the last."""
    key, query = floats_at(keys), floats_at(queries)
    even, odd = splat(0.0), splat(0.0)
    for pair in range(depth // 2):
        n = 2 * pair
        even = fma(_update(state, n, decay, key[n], written), query[n], even)
        odd = fma(_update(state, n + 1, decay, key[n + 1], written), query[n + 1], odd)
    if depth % 2:
        even = fma(_update(state, depth - 1, decay, key[depth - 1], written), query[depth - 1], even)
    return even + odd


@inlined
def _update(state: int, n: int, decay: Vector, key: float, written: Vector) -> Vector:
    value = fma(load(state, n * WIDTH), decay, written * key)
    store(state, n * WIDTH, value)
    return value


@inlined
def _softplus(x: Vector) -> Vector:
    """log(1 + t) is 2 atanh(t / (2 + t)), whose series is short for t up to 1."""
    t = exp(0.0 - absolute(x))
    z = t / (2.0 + t)
    square = z * z
    series = fma(fma(fma(square, 1 / 13, 1 / 11), square, 1 / 9), square, 1 / 7)
    series = fma(fma(fma(series, square, 1 / 5), square, 1 / 3), square, 1.0)
    return fma(z + z, series, maximum(x, splat(0.0)))


def _log(address: int, task: int, num_tasks: int, _scratch: int) -> None:
    """Keeps the inputs of unverified tokens. It follows the scan, which reads the entries that this overwrites."""
    op = carray(pointer(address), 1, _ARGUMENTS)[0]
    batch = carray(pointer(op.batch), 1, BATCH)[0]
    for index in range(task, batch.num_sequences, num_tasks):
        sequence = carray(pointer(batch.sequences), batch.num_sequences, SEQUENCE)[index]
        for position in range(max(sequence.first_position, sequence.verified), sequence.end_position):
            row = sequence.first_token + position - sequence.first_position
            entry = sequence.log + op.log_offset + (position - sequence.verified) * op.log_stride
            copy(op.inputs + row * op.input_stride, entry, op.input_width)


SCAN, LOG = Kernel(_scan, _ARGUMENTS), Kernel(_log, _ARGUMENTS)

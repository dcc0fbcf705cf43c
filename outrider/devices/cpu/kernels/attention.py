"""Paged attention over chains and trees.

A page holds one KV head's keys and values for one block, both as weight panels: keys with a column for
each token, values with a step for each token. Values are therefore summed in order of position, and a masked
token adds an exact zero, so a token's result does not depend on the slots of its ancestors.
"""

import functools
from typing import Any

import numpy as np
from numba import carray

from outrider.devices.cpu.kernels.compiling import Kernel, inlined, record, specialized
from outrider.devices.cpu.kernels.formats import (
    BFLOAT16,
    BLOCK_HEADER,
    BLOCK_STEPS,
    FLOAT32,
    LINE,
    VALUES_PER_STEP,
    block_stride,
    count_blocks,
    divide_up,
    pack_row,
    packed_input_bytes,
    rows_per_tile,
)
from outrider.devices.cpu.kernels.isa import MAX_ROWS, PANEL
from outrider.devices.cpu.kernels.native import floats_at, longs_at, pointer, shorts_at, words_at
from outrider.devices.cpu.kernels.tile import tile
from outrider.devices.cpu.kernels.vector import (
    WIDTH,
    absolute,
    add_to_tally,
    copy,
    exp,
    largest,
    load,
    load_until,
    maximum,
    new_tally,
    splat,
    store,
    store_bfloat16,
    tally_total,
    tanh,
    where_less,
)

PAGE_TOKENS = 32

BATCH = record("num_sequences sequences positions")
# The last `num_slots - num_trunk_slots` slots form a tree, and `parents` gives each one's parent slot.
SEQUENCE = record("first_token num_tokens num_slots num_trunk_slots blocks parents")

_ARGUMENTS = record(
    "batch queries query_stride keys key_stride values value_stride out out_stride "
    "num_heads num_kv_heads head_size padded_head_size "
    "pages "  # this layer's first page in block 0
    "block_bytes page_bytes key_format "
    "rotations "  # [position][cosines, sines], if queries and keys are still to be rotated
    "window",
    floats="scale softcap",
)


def scratch_bytes(padded_head_size: int, max_slots: int) -> int:
    heads = 4 * padded_head_size * (2 + MAX_ROWS) + packed_input_bytes(MAX_ROWS, padded_head_size)
    padded = max_slots + 2 * PAGE_TOKENS
    return LINE + heads + 4 * MAX_ROWS * padded + packed_input_bytes(MAX_ROWS, padded)


@inlined
def _page(op: Any, sequence: Any, index: int, kv_head: int) -> int:
    return op.pages + longs_at(sequence.blocks)[index] * op.block_bytes + kv_head * op.page_bytes


@inlined
def _half_page(op: Any, sequence: Any, first_page: int, num_pages: int, kv_head: int, index: int) -> int:
    """For prefetching, in the order of reading: a head's keys, its values, and then the next head's keys."""
    num_halves = np.uint32(index) // np.uint32(num_pages)
    page = _page(op, sequence, first_page + index - num_halves * num_pages, kv_head)
    return page + num_halves * (op.page_bytes // 2)


@inlined
def _read_head(op: Any, source: int, position: int, scale: float, out: int) -> None:
    """Copies a query or key, rotated if need be, scaled and zero-padded."""
    size = op.head_size
    if op.rotations:
        half = size // 2
        angles = op.rotations + 4 * size * position
        for side in range(2):  # the second half overwrites what the first wrote past its end
            for index in range(0, half, WIDTH):
                low, high = load_until(source, index, half), load_until(source + 4 * half, index, half)
                cosines, sines = load_until(angles, index, half), load_until(angles + 4 * half, index, half)
                turned = high * cosines + low * sines if side else low * cosines - high * sines
                store(out, side * half + index, turned * scale)
        for index in range(size, op.padded_head_size):
            floats_at(out)[index] = 0
    else:
        for index in range(0, op.padded_head_size, WIDTH):
            store(out, index, load_until(source, index, size) * scale)


def _store_kv(address: int, task: int, num_tasks: int, scratch: int) -> None:
    """Writes the new tokens' keys and values into their pages."""
    op = carray(pointer(address), 1, _ARGUMENTS)[0]
    batch = carray(pointer(op.batch), 1, BATCH)[0]
    sequences = carray(pointer(batch.sequences), batch.num_sequences, SEQUENCE)
    for item in range(task, batch.num_sequences * op.num_kv_heads, num_tasks):
        sequence, kv_head = sequences[item // op.num_kv_heads], item % op.num_kv_heads
        for index in range(sequence.num_tokens):
            row, slot = sequence.first_token + index, sequence.num_slots - sequence.num_tokens + index
            page = _page(op, sequence, slot // PAGE_TOKENS, kv_head)
            offset = 4 * op.head_size * kv_head
            _read_head(op, op.keys + row * op.key_stride + offset, longs_at(batch.positions)[row], 1.0, scratch)
            _store_key(op, scratch, page, slot % PAGE_TOKENS)
            _store_value(op, op.values + row * op.value_stride + offset, page + op.page_bytes // 2, slot % PAGE_TOKENS)


@inlined
def _store_key(op: Any, key: int, page: int, token: int) -> None:
    if op.key_format != FLOAT32:
        for index in range(0, op.padded_head_size, WIDTH):
            store_bfloat16(key, index, load(key, index))
    num_steps = op.padded_head_size // VALUES_PER_STEP[op.key_format]
    first = token // PANEL * num_steps * PANEL + token % PANEL
    for step in range(num_steps):
        if op.key_format == BFLOAT16:
            shorts_at(page)[first + step * PANEL] = shorts_at(key)[step]
        else:
            words_at(page)[first + step * PANEL] = words_at(key)[step]


@inlined
def _store_value(op: Any, value: int, page: int, token: int) -> None:
    for index in range(0, op.padded_head_size, WIDTH):
        x = load_until(value, index, op.head_size)
        x = where_less(absolute(x), 1e38, x, 0.0)  # zero times a stale NaN would corrupt the block's next request
        at = (index // PANEL * PAGE_TOKENS + token) * PANEL + index % PANEL
        if op.key_format == FLOAT32:
            store(page, at, x)
        else:
            store_bfloat16(page, at, x)


@functools.cache
def attend_kernel(key_format: int) -> Kernel:
    value_format = FLOAT32 if key_format == FLOAT32 else BFLOAT16

    def attend(address: int, task: int, num_tasks: int, scratch: int) -> None:
        _attend(key_format, value_format, carray(pointer(address), 1, _ARGUMENTS)[0], task, num_tasks, scratch)

    return Kernel(attend, _ARGUMENTS, variant=str(key_format))


@specialized
def _attend(key_format: int, value_format: int, op: Any, task: int, num_tasks: int, scratch: int) -> None:
    """Queries that share a KV head go through the tile together, so they read each page once."""
    batch = carray(pointer(op.batch), 1, BATCH)[0]
    first_item = 0
    for sequence in carray(pointer(batch.sequences), batch.num_sequences, SEQUENCE):
        num_queries = sequence.num_tokens * (op.num_heads // op.num_kv_heads)
        tile_rows = rows_per_tile(num_queries)
        num_tiles = divide_up(num_queries, tile_rows)
        # A task gets neighbouring items, so that a head's later tiles find its pages in the core's own cache.
        num_items, share = op.num_kv_heads * num_tiles, (task + first_item) % num_tasks
        for item in range(divide_up(share * num_items, num_tasks), divide_up((share + 1) * num_items, num_tasks)):
            kv_head, first = item // num_tiles, item % num_tiles * tile_rows
            count = min(tile_rows, num_queries - first)
            _attend_tile(key_format, value_format, op, sequence, batch.positions, kv_head, first, count, scratch)
        first_item += num_items


@specialized
def _attend_tile(
    key_format: int,
    value_format: int,
    op: Any,
    sequence: Any,
    positions: int,
    kv_head: int,
    first: int,
    count: int,
    scratch: int,
) -> None:
    group = op.num_heads // op.num_kv_heads
    first_slot = sequence.num_slots - sequence.num_tokens
    end = first_slot + (first + count - 1) // group + 1
    # No query of the tile has a lower position than its first one or, in a tree, than the end of the trunk.
    lowest = min(first_slot + first // group, sequence.num_trunk_slots)
    first_page = max(0, lowest + 1 - op.window) // PAGE_TOKENS if op.window else 0
    num_pages = divide_up(end, PAGE_TOKENS) - first_page

    head_bytes, stride = 4 * op.padded_head_size, block_stride(key_format, count)
    key_blocks = count_blocks(key_format, op.padded_head_size)
    score_stride = 4 * num_pages * PAGE_TOKENS
    head = scratch + LINE  # the first line holds each row's denominator
    sums = head + 2 * head_bytes
    queries = sums + count * head_bytes
    scores = queries + key_blocks * stride
    weights = scores + count * score_stride

    for index in range(count):
        row, head_index = sequence.first_token + (first + index) // group, kv_head * group + (first + index) % group
        source = op.queries + row * op.query_stride + 4 * op.head_size * head_index
        _read_head(op, source, longs_at(positions)[row], op.scale, head)
        pack_row(head, key_format, key_blocks, queries, stride, index)

    panel_bytes = op.page_bytes // 2 // (PAGE_TOKENS // PANEL)
    for index in range(num_pages):
        page = _page(op, sequence, first_page + index, kv_head)
        ahead = _half_page(op, sequence, first_page, num_pages, kv_head, index + 1)
        for panel in range(PAGE_TOKENS // PANEL):
            out, at = scores + 4 * (index * PAGE_TOKENS + panel * PANEL), panel * panel_bytes
            tile(
                key_format,
                count,
                queries,
                stride,
                page + at,
                0,
                key_blocks,
                out,
                score_stride,
                0,
                ahead + at,
                panel_bytes // key_blocks,
            )

    for index in range(count):
        row_scores, offset = scores + index * score_stride, (first + index) // group
        if op.softcap:
            for at in range(0, num_pages * PAGE_TOKENS, WIDTH):
                store(row_scores, at, tanh(load(row_scores, at) / op.softcap) * op.softcap)
        position = longs_at(positions)[sequence.first_token + offset]
        oldest = max(0, position + 1 - op.window) if op.window else 0
        start = first_page * PAGE_TOKENS
        _mask(
            sequence,
            row_scores - 4 * start,
            start,
            start + num_pages * PAGE_TOKENS,
            first_slot + offset,
            position,
            oldest,
        )
        line = weights + BLOCK_HEADER + index * LINE
        floats_at(scratch)[index] = _exponentiate(row_scores, num_pages * PAGE_TOKENS, line, stride)

    num_panels, value_blocks = op.padded_head_size // PANEL, PAGE_TOKENS // BLOCK_STEPS
    panel_bytes = op.page_bytes // 2 // num_panels
    for index in range(num_pages):
        page = _page(op, sequence, first_page + index, kv_head) + op.page_bytes // 2
        ahead = _half_page(op, sequence, first_page, num_pages, kv_head, num_pages + index + 1)
        inputs = weights + index * value_blocks * stride
        for panel in range(num_panels):
            out, at = sums + 4 * PANEL * panel, panel * panel_bytes
            tile(
                value_format,
                count,
                inputs,
                stride,
                page + at,
                0,
                value_blocks,
                out,
                head_bytes,
                index,
                ahead + at,
                panel_bytes // value_blocks,
            )

    for index in range(count):
        row, head_index = sequence.first_token + (first + index) // group, kv_head * group + (first + index) % group
        for at in range(0, op.padded_head_size, WIDTH):
            store(head, at, load(sums + index * head_bytes, at) / floats_at(scratch)[index])
        copy(head, op.out + row * op.out_stride + 4 * op.head_size * head_index, op.head_size)


@inlined
def _mask(sequence: Any, scores: int, start: int, end: int, own_slot: int, position: int, oldest: int) -> None:
    """Keeps the scores of a token's own slot and its ancestors, back to position `oldest`."""
    score_of_slot, trunk = floats_at(scores), sequence.num_trunk_slots
    ancestor = own_slot
    for slot in range(end - 1, max(start, min(own_slot + 1, trunk)) - 1, -1):
        if slot == ancestor and position >= oldest:
            ancestor = longs_at(sequence.parents)[slot - trunk]
            position -= 1
        else:
            score_of_slot[slot] = -np.inf
    for slot in range(start, min(oldest, trunk)):
        score_of_slot[slot] = -np.inf


@inlined
def _exponentiate(scores: int, count: int, line: int, stride: int) -> float:
    """Writes softmax's numerators as a row of an input tile, and returns their sum."""
    peaks = splat(-np.inf)
    for index in range(0, count, WIDTH):
        peaks = maximum(peaks, load(scores, index))
    peak = largest(peaks)
    tally = new_tally()
    for block in range(count // WIDTH):
        numerators = exp(load(scores, block * WIDTH) - peak)
        store(line + block * stride, 0, numerators)
        tally = add_to_tally(tally, numerators)
    return tally_total(tally)


STORE_KV = Kernel(_store_kv, _ARGUMENTS)

"""Paged attention over chains and trees.

Keys are read in tiles of positions, not of slots, so a row's ancestors fill the same columns wherever they lie.
Tile t goes to split t mod NUM_SPLITS, which spreads even one row over the card in a way that only its position
decides. A tile that a row cannot see leaves the row's sums exactly as they were. The splits are then folded together in
order: by `merge`, or in a long batch, which fills the card anyway, by the one program that computes them all.

The table of a pass is int32: the numbers of rows and of Q blocks, where the Q blocks start, and then ROW_FIELDS for
each row: its position, its cache address, and where its path starts. The trunk is a request's slots before its draft
branches, and a path gives a slot for each position from there on. A Q block is a few rows of one request that read the
trunk together. It has Q_BLOCK_FIELDS: its first row, its number of rows, its lowest and highest position, the trunk's
length, and where the request's block table starts.
"""

import triton
import triton.language as tl

from outrider.devices.cuda.kernels.common import INFINITY, dot, load_sum, narrow, tanh

BLOCK_SIZE = tl.constexpr(32)
NUM_SPLITS = tl.constexpr(16)
HEADER, ROW_FIELDS, Q_BLOCK_FIELDS = tl.constexpr(3), tl.constexpr(3), tl.constexpr(6)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that two of them differ by zero


@triton.jit(do_not_specialize=["num_slots"])
def store_kv(
    parts: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    table: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    num_slots: tl.tensor,
    epsilon: tl.tensor,
    NUM_PARTS: tl.constexpr,
    NUM_ROTATED: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Normalises and rotates a row's queries and keys, and stores its keys and values."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(table):
        record = table + HEADER + ROW_FIELDS * row
        heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, PADDED)[None, :]
        WIDTH: tl.constexpr = (NUM_HEADS + 2 * NUM_KV_HEADS) * SIZE
        inside = (heads < NUM_HEADS + 2 * NUM_KV_HEADS) & (columns < SIZE)
        is_query, is_value = heads < NUM_HEADS, heads >= NUM_HEADS + NUM_KV_HEADS
        source = parts + row * NUM_PARTS * WIDTH + heads * SIZE
        x = load_sum(source + columns, inside, NUM_PARTS, WIDTH)
        turned = x
        if query_gain is not None:
            factor = 1.0 / tl.sqrt_rn(tl.sum(x * x, 1)[:, None] / SIZE + epsilon)
            turned = x * factor * _gains(query_gain, key_gain, is_query, columns, SIZE)
        if NUM_ROTATED > 0:
            is_low, is_rotated = columns < NUM_ROTATED // 2, columns < NUM_ROTATED
            partners = tl.where(is_low, columns + NUM_ROTATED // 2, columns - NUM_ROTATED // 2)
            partner = load_sum(source + partners, inside & is_rotated, NUM_PARTS, WIDTH)
            if query_gain is not None:
                partner = partner * factor * _gains(query_gain, key_gain, is_query, partners, SIZE)
            angles = tl.load(record).to(tl.int64) * NUM_ROTATED + columns
            cosine, sine = tl.load(cosines + angles, is_rotated, 1.0), tl.load(sines + angles, is_rotated, 0.0)
            turned = turned * cosine + tl.where(is_low, -partner, partner) * sine
        # Rows of a Q block weigh each other's values by zero, which would not cancel an infinity.
        LARGEST: tl.constexpr = 65504.0 if pages.dtype.element_ty == tl.float16 else 1e38
        x = narrow(tl.where(is_value, tl.clamp(x, -LARGEST, LARGEST), turned), pages.dtype.element_ty)
        tl.store(queries + (row * NUM_HEADS + heads) * SIZE + columns, x, inside & is_query)
        slots = (heads - NUM_HEADS).to(tl.int64) * num_slots + tl.load(record + 1)
        tl.store(pages + slots * PAGE_WIDTH + columns, x, inside & (heads >= NUM_HEADS))


@triton.jit
def _gains(
    query_gain: tl.tensor, key_gain: tl.tensor, is_query: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    inside = columns < SIZE
    return tl.where(is_query, tl.load(query_gain + columns, inside, 0.0), tl.load(key_gain + columns, inside, 0.0))


@triton.jit(do_not_specialize=["num_slots"])
def attend(
    queries: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_slots: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """For one split: the weighted sum of values, and in `weights` the best score and the sum of the weights.

    Given `out` in place of those two, it computes all splits and writes the result there.
    """
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    kv_head, own_split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    lanes, columns = tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    members = lanes // GROUP
    keys, values = pages + kv_head * num_slots * PAGE_WIDTH, pages + (NUM_KV_HEADS + kv_head) * num_slots * PAGE_WIDTH
    num_q_blocks = tl.load(table + 1)
    for index in range(tl.program_id(0), num_q_blocks, tl.num_programs(0)):
        q_block = table + tl.load(table + 2) + Q_BLOCK_FIELDS * (num_q_blocks - 1 - index)  # a prompt's longest first
        highest = tl.load(q_block + 3)
        if own_split * KEYS <= highest:
            first_row, count, trunk = tl.load(q_block), tl.load(q_block + 1), tl.load(q_block + 4)
            blocks, records = table + tl.load(q_block + 5), table + HEADER + ROW_FIELDS * first_row
            is_used = members < count
            positions = tl.load(records + ROW_FIELDS * members, is_used, -1)[:, None]
            heads = (first_row + members).to(tl.int64) * NUM_HEADS + kv_head * GROUP + lanes % GROUP
            is_query = is_used[:, None] & (columns < SIZE)
            q = tl.load(queries + heads[:, None] * SIZE + columns, is_query, 0.0)
            oldest = tl.maximum(tl.load(q_block + 2) + 1 - WINDOW, 0) if WINDOW else 0
            all_best, all_weight, all_total = _nothing(LANES, PADDED)
            num_splits = 1 if out is None else tl.minimum(highest // KEYS + 1, NUM_SPLITS)
            for offset in range(num_splits):
                # In rounds of NUM_SPLITS tiles. A tile past the trunk is read once for each row, along its path.
                split = own_split + offset
                first = (oldest // KEYS - split + NUM_SPLITS - 1) // NUM_SPLITS
                end = (highest // KEYS - split) // NUM_SPLITS + 1
                fork = tl.where(highest < trunk, end, (trunk // KEYS - split + NUM_SPLITS - 1) // NUM_SPLITS)
                num_shared = tl.maximum(fork - first, 0)
                best, weight, total = _nothing(LANES, PADDED)
                for step in range(num_shared + (end - first - num_shared) * count):
                    is_shared, beyond = step < num_shared, tl.maximum(step - num_shared, 0)
                    owner = beyond % count
                    tile = (first + tl.minimum(step, num_shared) + beyond // count) * NUM_SPLITS + split
                    seen = tile * KEYS + tl.arange(0, KEYS)
                    exists = seen <= tl.where(is_shared, highest, tl.load(records + ROW_FIELDS * owner))
                    path = table + tl.load(records + ROW_FIELDS * owner + 2)
                    slots = tl.where(seen < trunk, seen, tl.load(path + (seen - trunk), exists & (seen >= trunk), 0))
                    addresses = tl.load(blocks + slots // BLOCK_SIZE, exists, 0) * BLOCK_SIZE + slots % BLOCK_SIZE
                    places = addresses.to(tl.int64)[:, None] * PAGE_WIDTH + columns
                    inside = exists[:, None] & (columns < SIZE)
                    k, v = tl.load(keys + places, inside, 0.0), tl.load(values + places, inside, 0.0)

                    scores = dot(q, tl.trans(k), tl.full((LANES, KEYS), 0.0, tl.float32)) * scale
                    if SOFTCAP > 0:
                        scores = tanh(scores / SOFTCAP) * SOFTCAP
                    is_visible = (seen[None, :] <= positions) & (is_shared | (members == owner))[:, None]
                    if WINDOW:
                        is_visible &= seen[None, :] > positions - WINDOW
                    scores = tl.where(is_visible, scores, -INFINITY)
                    new_best = tl.maximum(best, tl.max(scores, 1))
                    fading = _fading(best, new_best)
                    shares = tl.exp(scores - new_best[:, None])
                    best, weight = new_best, weight * fading + tl.sum(shares, 1)
                    total = dot(narrow(shares, v.dtype), v, total * fading[:, None])

                if out is None:
                    results = heads * NUM_SPLITS + split
                    tl.store(sums + results[:, None] * PADDED + columns, total, is_used[:, None])
                    tl.store(weights + 2 * results, best, is_used)
                    tl.store(weights + 2 * results + 1, weight, is_used)
                else:
                    all_best, all_weight, all_total = _fold(all_best, all_weight, all_total, best, weight, total)
            if out is not None:
                tl.store(out + heads[:, None] * SIZE + columns, _mean(all_total, all_weight, out), is_query)


@triton.jit
def merge(
    sums: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Joins the splits of a row. A row that only pads the batch gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(table + HEADER + ROW_FIELDS * row, row < tl.load(table), -1)
    heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, PADDED)[None, :]
    all_best, all_weight, all_total = _nothing(HEADS, PADDED)
    for split in tl.static_range(NUM_SPLITS):
        results = (row * NUM_HEADS + heads) * NUM_SPLITS + split
        exists = tl.where(heads < NUM_HEADS, position, -1) >= split * KEYS
        best, weight = (
            tl.load(weights + 2 * results, exists, _NO_SCORE),
            tl.load(weights + 2 * results + 1, exists, 0.0),
        )
        total = tl.load(sums + results[:, None] * PADDED + columns, exists[:, None], 0.0)
        all_best, all_weight, all_total = _fold(all_best, all_weight, all_total, best, weight, total)
    inside = (heads < NUM_HEADS)[:, None] & (columns < SIZE)
    tl.store(out + (row * NUM_HEADS + heads[:, None]) * SIZE + columns, _mean(all_total, all_weight, out), inside)


@triton.jit
def _nothing(COUNT: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best score, the weight and the weighted sum before any key."""
    zeros = tl.full((COUNT,), 0.0, tl.float32)
    return zeros + _NO_SCORE, zeros, tl.full((COUNT, PADDED), 0.0, tl.float32)


@triton.jit
def _fading(best: tl.tensor, new_best: tl.tensor) -> tl.tensor:
    return tl.where(new_best == best, 1.0, tl.exp(best - new_best))


@triton.jit
def _fold(
    all_best: tl.tensor,
    all_weight: tl.tensor,
    all_total: tl.tensor,
    best: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_best = tl.maximum(all_best, best)
    old, new = _fading(all_best, new_best), _fading(best, new_best)
    return new_best, all_weight * old + weight * new, all_total * old[:, None] + total * new[:, None]


@triton.jit
def _mean(total: tl.tensor, weight: tl.tensor, out: tl.tensor) -> tl.tensor:
    return narrow(total * (1.0 / tl.where(weight == 0, 1.0, weight))[:, None], out.dtype.element_ty)

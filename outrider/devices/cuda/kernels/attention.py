"""Paged attention over chains and trees.

Keys are read in tiles of positions, not of slots, so a row's ancestors fill the same columns wherever they lie.
Tile t goes to split t mod NUM_SPLITS, which spreads even one row over the card in a way that only its position
decides. A tile that a row cannot see leaves the row's sums exactly as they were.

The table of a pass is int32: the numbers of rows and of bundles, where the bundles start, and then ROW_FIELDS for each
row: its position, its cache address, and where its path starts. A path gives a slot for each position from the
trunk's end on. A bundle is a few rows of one request that read the trunk together. It has BUNDLE_FIELDS: its first
row, its number of rows, its lowest and highest position, the trunk's length, and where the request's blocks start.
"""

import triton
import triton.language as tl

from outrider.devices.cuda.kernels.common import INFINITY, dot, load_sum, narrow, tanh

BLOCK_SIZE = tl.constexpr(32)
NUM_SPLITS = tl.constexpr(16)
HEADER, ROW_FIELDS, BUNDLE_FIELDS = tl.constexpr(3), tl.constexpr(3), tl.constexpr(6)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that two of them differ by zero


@triton.jit(do_not_specialize=["num_slots"])
def remember(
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
        # Rows of a bundle weigh each other's values by zero, which would not cancel an infinity.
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
    """For one split: the weighted sum of values, and in `weights` the best score and the sum of the weights."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    kv_head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    lanes, columns = tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    members = lanes // GROUP
    keys, values = pages + kv_head * num_slots * PAGE_WIDTH, pages + (NUM_KV_HEADS + kv_head) * num_slots * PAGE_WIDTH
    for index in range(tl.program_id(0), tl.load(table + 1), tl.num_programs(0)):
        bundle = table + tl.load(table + 2) + BUNDLE_FIELDS * index
        highest = tl.load(bundle + 3)
        if split * KEYS <= highest:
            first_row, count, trunk = tl.load(bundle), tl.load(bundle + 1), tl.load(bundle + 4)
            blocks, records = table + tl.load(bundle + 5), table + HEADER + ROW_FIELDS * first_row
            is_used = members < count
            positions = tl.load(records + ROW_FIELDS * members, is_used, -1)[:, None]
            heads = (first_row + members).to(tl.int64) * NUM_HEADS + kv_head * GROUP + lanes % GROUP
            q = tl.load(queries + heads[:, None] * SIZE + columns, is_used[:, None] & (columns < SIZE), 0.0)

            # In rounds of NUM_SPLITS tiles. A tile past the trunk is read once for each row, along that row's path.
            oldest = tl.maximum(tl.load(bundle + 2) + 1 - WINDOW, 0) if WINDOW else 0
            first = (oldest // KEYS - split + NUM_SPLITS - 1) // NUM_SPLITS
            end = (highest // KEYS - split) // NUM_SPLITS + 1
            fork = tl.where(highest < trunk, end, (trunk // KEYS - split + NUM_SPLITS - 1) // NUM_SPLITS)
            num_shared = tl.maximum(fork - first, 0)
            best, weight = tl.full((LANES,), _NO_SCORE, tl.float32), tl.full((LANES,), 0.0, tl.float32)
            total = tl.full((LANES, PADDED), 0.0, tl.float32)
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
                fading = tl.where(new_best == best, 1.0, tl.exp(best - new_best))
                shares = tl.exp(scores - new_best[:, None])
                best, weight = new_best, weight * fading + tl.sum(shares, 1)
                total = dot(narrow(shares, v.dtype), v, total * fading[:, None])

            results = heads * NUM_SPLITS + split
            tl.store(sums + results[:, None] * PADDED + columns, total, is_used[:, None])
            tl.store(weights + 2 * results, best, is_used)
            tl.store(weights + 2 * results + 1, weight, is_used)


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
    heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, PADDED)
    splits = tl.arange(0, NUM_SPLITS)[None, :]
    results, exists = (row * NUM_HEADS + heads) * NUM_SPLITS + splits, (heads < NUM_HEADS) & (splits * KEYS <= position)
    best = tl.load(weights + 2 * results, exists, _NO_SCORE)
    shares = tl.exp(best - tl.max(best, 1)[:, None])
    weight = tl.sum(shares * tl.load(weights + 2 * results + 1, exists, 0.0), 1)[:, None]
    totals = tl.load(sums + results[:, :, None] * PADDED + columns[None, None, :], exists[:, :, None], 0.0)
    x = tl.sum(totals * shares[:, :, None], 1) / tl.where(weight == 0, 1.0, weight)
    inside = (heads < NUM_HEADS) & (columns[None, :] < SIZE)
    tl.store(out + (row * NUM_HEADS + heads) * SIZE + columns[None, :], narrow(x, out.dtype.element_ty), inside)

"""Turns rows of logits into scores, as `SamplingContext.scores` does on the host.

The table is int32 words, some of which hold floats. It starts with a record for each row of logits, and the
records say where the lists after them start.
"""

import triton
import triton.language as tl

from outrider.devices.cuda.kernels.common import INFINITY
from outrider.sampling.processors import NEGLIGIBLE
from outrider.sampling.sample import MISSING_LOGIT

# Each list is a start and a length. An edit is a token, its bias, its repetition penalty and what it then loses.
# The banned tokens are followed by as many spare words.
ROW_INDEX, MASK, EDITS, NUM_EDITS, BANNED, NUM_BANNED, TOP_K, TEMPERATURE, LOG_MIN_P, TOP_P = map(
    tl.constexpr, range(10)
)
SCORED, NUM_SCORED, NUM_TOP_TOKENS, NOISY, KEY_LOW, KEY_HIGH, POSITION = map(tl.constexpr, range(10, 17))
NUM_TOP_LOGPROBS, RANKS_SCORES, NUM_FIELDS = map(tl.constexpr, range(17, 20))
_NEGLIGIBLE, _MISSING_LOGIT = tl.constexpr(NEGLIGIBLE), tl.constexpr(MISSING_LOGIT)


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return word.to(tl.float32, bitcast=True)


@triton.jit
def process(
    logits: tl.tensor,
    table: tl.tensor,
    all_scores: tl.tensor,
    bests: tl.tensor,
    NUM_LOGITS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A barrier stands between two stages wherever one thread may read what another wrote."""
    number, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    record, scores = table + NUM_FIELDS * number, all_scores + number * VOCAB
    source, mask = logits + tl.load(record + ROW_INDEX).to(tl.int64) * NUM_LOGITS, tl.load(record + MASK)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + lanes
        x = tl.load(source + tokens, tokens < NUM_LOGITS, _MISSING_LOGIT)
        if mask > 0:
            words = tl.load(table + mask + tokens // 32, tokens < VOCAB, 0)
            x = tl.where((words >> (tokens % 32)) & 1 != 0, x, -INFINITY)
        tl.store(scores + tokens, x, tokens < VOCAB)
    tl.debug_barrier()
    _edit(scores, table + tl.load(record + EDITS), tl.load(record + NUM_EDITS))

    banned, num_banned = table + tl.load(record + BANNED), tl.load(record + NUM_BANNED)
    _exchange(scores, banned, num_banned)
    best = largest(scores, VOCAB, BLOCK)
    if best == -INFINITY:  # a grammar leaves nothing else
        _exchange(scores, banned, num_banned)
        best = largest(scores, VOCAB, BLOCK)

    temperature = _float(tl.load(record + TEMPERATURE))
    if (temperature > 0) & (tl.abs(best) < INFINITY):
        best = tl.div_rn(best, temperature)
        floor = best + _float(tl.load(record + LOG_MIN_P))
        _rescale(scores, temperature, floor, VOCAB, BLOCK)
        top_k, top_p = tl.load(record + TOP_K), _float(tl.load(record + TOP_P))
        if (top_k > 0) | (top_p < 1):
            floor = tl.maximum(floor, best - _NEGLIGIBLE)
            if top_k > 0:
                floor = _cut(scores, floor, best, top_k.to(tl.float32), False, VOCAB, BLOCK)
            if top_p < 1:
                mass, _, _ = _weigh(scores, floor, best, True, VOCAB, BLOCK)
                floor = _cut(scores, floor, best, top_p * mass, True, VOCAB, BLOCK)
            _rescale(scores, tl.full((), 1.0, tl.float32), floor, VOCAB, BLOCK)
    tl.store(bests + number, best)


@triton.jit
def _edit(scores: tl.tensor, edits: tl.tensor, count: tl.tensor) -> None:
    for start in range(0, count, 1024):
        at = start + tl.arange(0, 1024)
        inside = at < count
        places = scores + tl.load(edits + at, inside, 0)
        x = tl.load(places, inside, 0.0) + _float(tl.load(edits + count + at, inside, 0))
        penalty = tl.where(inside, _float(tl.load(edits + 2 * count + at, inside, 0)), 1.0)
        x = tl.where(x > 0, tl.div_rn(x, penalty), x * penalty)
        tl.store(places, x - _float(tl.load(edits + 3 * count + at, inside, 0)), inside)
    tl.debug_barrier()


@triton.jit
def _exchange(scores: tl.tensor, tokens: tl.tensor, count: tl.tensor) -> None:
    """Swaps the scores of `tokens` with the floats that follow the list."""
    for start in range(0, count, 1024):
        at = start + tl.arange(0, 1024)
        inside = at < count
        places, spares = scores + tl.load(tokens + at, inside, 0), tokens + count + at
        score, spare = tl.load(places, inside, 0.0), tl.load(spares, inside, 0)
        tl.debug_barrier()
        tl.store(places, _float(spare), inside)
        tl.store(spares, score.to(tl.int32, bitcast=True), inside)
    tl.debug_barrier()


@triton.jit
def largest(scores: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Infinite if there is a NaN."""
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(scores + tokens, tokens < VOCAB, -INFINITY)
        best = tl.maximum(best, tl.where(x == x, x, INFINITY))
    return tl.max(best, 0)


@triton.jit
def _rescale(
    scores: tl.tensor, temperature: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.div_rn(tl.load(scores + tokens, tokens < VOCAB, 0.0), temperature)
        tl.store(scores + tokens, tl.where(x < floor, -INFINITY, x), tokens < VOCAB)
    tl.debug_barrier()


@triton.jit
def _weigh(
    scores: tl.tensor, bar: tl.tensor, best: tl.tensor, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or mass of the scores from `bar` up, the least of them, and the greatest of the others."""
    total = tl.full((BLOCK,), 0.0, tl.float32)
    above, below = tl.full((BLOCK,), INFINITY, tl.float32), tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(scores + tokens, tokens < VOCAB, -INFINITY)
        is_above = x >= bar
        total += tl.where(is_above, tl.exp(x - best) if BY_MASS else 1.0, 0.0)
        above, below = tl.where(is_above, tl.minimum(above, x), above), tl.where(is_above, below, tl.maximum(below, x))
    return tl.sum(total, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _cut(
    scores: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    needed: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps the count or mass needed. Its bounds jump to scores, so it takes few rounds."""
    ceiling = best
    while floor < ceiling:
        middle = floor + 0.5 * (ceiling - floor)
        kept, above, below = _weigh(scores, tl.where(middle > floor, middle, ceiling), best, BY_MASS, VOCAB, BLOCK)
        floor, ceiling = tl.where(kept >= needed, above, floor), tl.where(kept >= needed, ceiling, below)
    return floor

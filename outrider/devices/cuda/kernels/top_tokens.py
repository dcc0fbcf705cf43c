"""Samples and ranks tokens from rows of scores, with the noise of `sampling.noise`. The table is that of `scores`.

Each chunk of the vocabulary finds its own top tokens, so that the noise is spread over the card, and one program
then merges them. Results are float64, which holds tokens and ranks exactly, in NUM_LISTS lists of one length.
"""

import triton
import triton.language as tl

from outrider.devices.cuda.kernels.common import INFINITY, either
from outrider.devices.cuda.kernels.scores import (
    KEY_HIGH,
    KEY_LOW,
    NOISY,
    NUM_FIELDS,
    NUM_SCORED,
    NUM_TOP_LOGPROBS,
    NUM_TOP_TOKENS,
    POSITION,
    RANKS_SCORES,
    ROW_INDEX,
    SCORED,
    largest,
)

# The ranked tokens are the sample and then the scored ones. TOTALS has the best score and the log-normaliser.
TOP_TOKENS, TOP_SCORES, TOP_LOGPROBS, TOP_VALUES, PROBS, VALUES, RANKS, TOTALS, NUM_LISTS = map(tl.constexpr, range(9))
_ROTATIONS = tl.constexpr(sum(bits << 5 * index for index, bits in enumerate((13, 15, 26, 6, 17, 29, 16, 24))))


@triton.jit
def _random_words(key_low: tl.tensor, key_high: tl.tensor, tokens: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The first word of Threefry-2x32-20."""
    k0, k1 = key_low.to(tl.uint32, bitcast=True), key_high.to(tl.uint32, bitcast=True)
    k2 = k0 ^ k1 ^ 0x1BD11BDA
    a, b = tokens.to(tl.uint32) + k0, tl.full(tokens.shape, 0, tl.uint32) + position.to(tl.uint32) + k1
    for index in tl.static_range(20):
        a += b
        b = ((b << (_ROTATIONS >> index % 8 * 5 & 31)) | (b >> (32 - (_ROTATIONS >> index % 8 * 5 & 31)))) ^ a
        if index % 4 == 3:
            k0, k1, k2 = k1, k2, k0
            a, b = a + k0, b + k1 + (index // 4 + 1)
    return a


@triton.jit
def _ranked_row(logits: tl.tensor, scores: tl.tensor, record: tl.tensor, NUM_LOGITS: tl.constexpr) -> tl.tensor:
    raw = logits + tl.load(record + ROW_INDEX).to(tl.int64) * NUM_LOGITS
    return either(tl.load(record + RANKS_SCORES) == 0, raw, scores)


@triton.jit(do_not_specialize=["length"])
def top_of_chunks(
    logits: tl.tensor,
    table: tl.tensor,
    all_scores: tl.tensor,
    chunk_tops: tl.tensor,
    length: tl.tensor,
    NUM_LOGITS: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """`chunk_tops` is [rows, chunks, the first four lists, length]."""
    number, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    record, scores = table + NUM_FIELDS * number, all_scores + number * VOCAB
    out = chunk_tops + (number * tl.num_programs(1) + chunk) * 4 * length
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(scores + tokens, tokens < VOCAB, -INFINITY).to(tl.float64)
    scored = table + tl.load(record + SCORED)
    for index in range(tl.load(record + NUM_SCORED)):
        x = tl.where(tokens == tl.load(scored + index), -INFINITY, x)
    if tl.load(record + NOISY) != 0:
        key_low, key_high = tl.load(record + KEY_LOW), tl.load(record + KEY_HIGH)
        words = _random_words(key_low, key_high, tokens, tl.load(record + POSITION))
        x -= tl.log(-tl.log((words.to(tl.float64) + 0.5) * 2.0**-32))
    _list_best(x, tokens, tl.load(record + NUM_TOP_TOKENS), out, length, VOCAB)
    num_top_logprobs = tl.load(record + NUM_TOP_LOGPROBS)
    if num_top_logprobs > 0:
        values = tl.load(_ranked_row(logits, scores, record, NUM_LOGITS) + tokens, tokens < VOCAB, -INFINITY)
        _list_best(values, tokens, num_top_logprobs, out + TOP_LOGPROBS * length, length, VOCAB)


@triton.jit
def _list_best(
    x: tl.tensor, tokens: tl.tensor, count: tl.tensor, out: tl.tensor, length: tl.tensor, VOCAB: tl.constexpr
) -> None:
    x = tl.where(x == x, x, -INFINITY)
    for index in range(count):
        best = tl.max(x, 0)
        token = tl.min(tl.where(x == best, tokens, VOCAB), 0)
        tl.store(out + index, token.to(tl.float64))
        tl.store(out + length + index, best.to(tl.float64))
        x = tl.where(tokens == token, -INFINITY, x)


@triton.jit(do_not_specialize=["length"])
def merge_chunks(
    logits: tl.tensor,
    table: tl.tensor,
    all_scores: tl.tensor,
    bests: tl.tensor,
    chunk_tops: tl.tensor,
    results: tl.tensor,
    length: tl.tensor,
    NUM_LOGITS: tl.constexpr,
    VOCAB: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    record, scores = table + NUM_FIELDS * number, all_scores + number * VOCAB
    out, lists = results + number * NUM_LISTS * length, chunk_tops + number * NUM_CHUNKS * 4 * length
    best, num_top_logprobs = tl.load(bests + number), tl.load(record + NUM_TOP_LOGPROBS)
    scored, num_scored = table + tl.load(record + SCORED), tl.load(record + NUM_SCORED)
    tl.store(out + TOTALS * length, best.to(tl.float64))
    pick = _merge(lists, tl.load(record + NUM_TOP_TOKENS), out, length, NUM_CHUNKS, PADDED_CHUNKS)
    if num_scored > 0:
        normalizer = _log_normalizer(scores, VOCAB, BLOCK)
        for index in range(num_scored):
            score = tl.load(scores + tl.load(scored + index)).to(tl.float64)
            tl.store(out + PROBS * length + 1 + index, tl.exp(score - normalizer))
    if num_top_logprobs >= 0:
        values = _ranked_row(logits, scores, record, NUM_LOGITS)
        _merge(
            lists + TOP_LOGPROBS * length,
            num_top_logprobs,
            out + TOP_LOGPROBS * length,
            length,
            NUM_CHUNKS,
            PADDED_CHUNKS,
        )
        tl.store(out + TOTALS * length + 1, _log_normalizer(values, VOCAB, BLOCK))
        for index in range(1 + num_scored):
            token = tl.where(index == 0, pick, tl.load(scored + index - 1, index > 0, 0))
            value, ahead = tl.load(values + token), tl.full((BLOCK,), 0, tl.int32)
            for start in range(0, VOCAB, BLOCK):
                tokens = start + tl.arange(0, BLOCK)
                x = tl.load(values + tokens, tokens < VOCAB, -INFINITY)
                ahead += ((x > value) | ((x == value) & (tokens < token))).to(tl.int32)
            tl.store(out + VALUES * length + index, value.to(tl.float64))
            tl.store(out + RANKS * length + index, (1 + tl.sum(ahead, 0)).to(tl.float64))


@triton.jit
def _merge(
    lists: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    NUM_CHUNKS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Returns the first token. Ties go to the lowest chunk, and so to the lowest id."""
    chunks = tl.arange(0, PADDED)
    num_taken, first = tl.full((PADDED,), 0, tl.int32), tl.full((), 0, tl.int32)
    for index in range(count):
        heads = lists + chunks * 4 * length + num_taken
        values = tl.load(heads + length, chunks < NUM_CHUNKS, -INFINITY)
        best = tl.max(values, 0)
        wins = chunks == tl.min(tl.where(values == best, chunks, PADDED), 0)
        token = tl.max(tl.load(heads, wins, 0.0), 0)
        tl.store(out + index, token)
        tl.store(out + length + index, best)
        num_taken, first = num_taken + wins.to(tl.int32), tl.where(index == 0, token.to(tl.int32), first)
    return first


@triton.jit
def _log_normalizer(values: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    best = largest(values, VOCAB, BLOCK)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(values + tokens, tokens < VOCAB, -INFINITY) - best)
    return best.to(tl.float64) + tl.log(tl.sum(total.to(tl.float64), 0))

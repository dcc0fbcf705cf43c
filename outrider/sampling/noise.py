"""Gumbel noise that depends only on a request's key, an output position and a token id."""

import math

import numba
import numpy as np
from numba import uint32

from outrider.kernel_cache import cached_jit

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_CHUNK = 64
# The most noise that a token can get, by the top byte of its random word.
_CEILINGS = -np.log(-np.log((np.arange(1, 257) * 2.0**24 - 0.5) / 2.0**32)) + 1e-9


@numba.njit(inline="always")
def _four_rounds(a: int, b: int, first_rotation: int) -> tuple[int, int]:
    for index in range(4):
        rotation = _ROTATIONS[first_rotation + index]
        a = uint32(a + b)
        b = uint32(uint32(uint32(b << rotation) | uint32(b >> (32 - rotation))) ^ a)
    return a, b


@cached_jit
def random_words(key_low: int, key_high: int, first_token: int, position: int, out: np.ndarray) -> None:
    """The first word of Threefry-2x32-20 (Salmon et al., 2011), with (token, position) as the counter."""
    k0, k1 = uint32(key_low), uint32(key_high)
    k2 = uint32(k0 ^ k1 ^ 0x1BD11BDA)
    for index in range(len(out)):
        a, b = _four_rounds(uint32(first_token + index + k0), uint32(position + k1), 0)
        a, b = _four_rounds(uint32(a + k1), uint32(b + k2 + 1), 4)
        a, b = _four_rounds(uint32(a + k2), uint32(b + k0 + 2), 0)
        a, b = _four_rounds(uint32(a + k0), uint32(b + k1 + 3), 4)
        a, b = _four_rounds(uint32(a + k1), uint32(b + k2 + 4), 0)
        out[index] = uint32(a + k2)


@cached_jit
def _leaders(
    scores: np.ndarray, noisy: bool, key_low: int, key_high: int, position: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    tokens, values = np.zeros(count, np.int64), np.full(count, -np.inf)
    words = np.zeros(_CHUNK, np.uint32)
    lift = _CEILINGS[-1] if noisy else 0.0
    for start in range(0, len(scores), _CHUNK):
        chunk = scores[start : start + _CHUNK]
        bar, num_over = np.float32(values[-1] - lift - 1e-3), 0
        for index in range(len(chunk)):
            num_over += chunk[index] > bar
        if num_over == 0:
            continue
        if noisy:
            random_words(key_low, key_high, start, position, words)
        for index in range(len(chunk)):
            value = np.float64(chunk[index])
            if noisy:
                if value + _CEILINGS[words[index] >> 24] <= values[-1]:  # spares nearly all the logarithms
                    continue
                value -= math.log(-math.log((words[index] + 0.5) / 2.0**32))
            place = count
            while place > 0 and value > values[place - 1]:
                if place < count:
                    tokens[place], values[place] = tokens[place - 1], values[place - 1]
                place -= 1
            if place < count:
                tokens[place], values[place] = start + index, value
    return tokens, values


def gumbel_top_k(
    scores: np.ndarray, count: int, key: int | None = None, position: int = 0
) -> tuple[list[int], list[float]]:
    """The `count` highest finite scores and their tokens, after adding noise if there is a key.

    Ties go to the lowest id. With noise, the first token is an exact draw from softmax(scores).
    """
    high, low = divmod(key or 0, 1 << 32)
    tokens, values = (array.tolist() for array in _leaders(scores, key is not None, low, high, position, count))
    num_finite = count - values.count(-math.inf)
    return tokens[:num_finite], values[:num_finite]

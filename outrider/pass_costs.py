"""The time of a forward pass, by its number of tokens."""

import bisect
import time
from collections.abc import Callable

import numpy as np

_TOKEN_COUNTS = (1, 2, 4, 6, 8, 10, 13, 16, 20, 26, 32, 48, 64)
_LEVEL_RATE, _SHAPE_RATE = 0.25, 0.05
_MAX_SURPRISE = 1.5  # a pass that the machine held up says little about the next


def measure_passes(run_pass: Callable[[int], object], max_num_tokens: int) -> dict[int, float]:
    """The best of two tries for each size, going no further once passes are bound by arithmetic."""
    seconds: dict[int, float] = {}
    for num_tokens in (count for count in _TOKEN_COUNTS if count <= max_num_tokens):
        tries = []
        for _ in range(2):
            start = time.perf_counter()
            run_pass(num_tokens)
            tries.append(time.perf_counter() - start)
        seconds[num_tokens] = min(tries)
        if num_tokens >= 16 and seconds[num_tokens] > 2 * seconds[1]:
            break
    return seconds


class PassCosts:
    """A curve measured at start-up that keeps learning: its level quickly, and its shape slowly."""

    def __init__(self, seconds_by_num_tokens: dict[int, float], max_num_tokens: int) -> None:
        self._sizes = sorted(seconds_by_num_tokens)
        self._seconds = np.array([seconds_by_num_tokens[count] for count in self._sizes])
        while self._sizes[-1] < max_num_tokens:
            self._sizes.append(2 * self._sizes[-1])
            self._seconds = np.append(self._seconds, 2 * self._seconds[-1])
        self._keep_rising()

    def seconds(self, num_tokens: int) -> float:
        return float(np.interp(num_tokens, self._sizes, self._seconds)) * max(1.0, num_tokens / self._sizes[-1])

    def observe(self, num_tokens: int, seconds: float) -> None:
        surprise = min(max(seconds / self.seconds(num_tokens), 1 / _MAX_SURPRISE), _MAX_SURPRISE)
        self._seconds *= surprise**_LEVEL_RATE
        self._seconds[min(bisect.bisect_left(self._sizes, num_tokens), len(self._sizes) - 1)] *= surprise**_SHAPE_RATE
        self._keep_rising()

    def token_seconds(self, num_tokens: int, count: int) -> np.ndarray:
        """What each of `count` further tokens adds, along the curve's lower convex hull, so that it never falls."""
        between = (size for size in self._sizes if num_tokens < size < num_tokens + count)
        corners = [num_tokens, *between, num_tokens + count]
        heights = np.interp(corners, self._sizes, self._seconds).tolist()
        added = np.empty(count)
        at = 0
        while at < len(corners) - 1:
            later = range(at + 1, len(corners))
            slope, end = min(((heights[to] - heights[at]) / (corners[to] - corners[at]), to) for to in later)
            added[corners[at] - num_tokens : corners[end] - num_tokens] = slope
            at = end
        return added

    def _keep_rising(self) -> None:
        self._seconds = np.minimum.accumulate(self._seconds[::-1])[::-1]

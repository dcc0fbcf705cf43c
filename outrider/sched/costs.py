"""The time of a model pass, by its number of rows."""

import bisect
import time
from collections.abc import Callable

import numpy as np

_ROW_COUNTS = (1, 2, 4, 6, 8, 10, 13, 16, 20, 26, 32, 48, 64)
_LEVEL_RATE, _SHAPE_RATE = 0.25, 0.05
_MAX_SURPRISE = 1.5  # a pass that the machine held up says little about the next


def measure_passes(run_pass: Callable[[int], object], max_rows: int) -> dict[int, float]:
    """The best of two tries for each size, going no further once passes are bound by arithmetic."""
    seconds: dict[int, float] = {}
    for num_rows in (count for count in _ROW_COUNTS if count <= max_rows):
        tries = []
        for _ in range(2):
            start = time.perf_counter()
            run_pass(num_rows)
            tries.append(time.perf_counter() - start)
        seconds[num_rows] = min(tries)
        if num_rows >= 16 and seconds[num_rows] > 2 * seconds[1]:
            break
    return seconds


class PassCosts:
    """A curve measured at start-up that keeps learning: its level quickly, and its shape slowly."""

    def __init__(self, seconds_by_rows: dict[int, float], max_rows: int) -> None:
        self._rows = sorted(seconds_by_rows)
        self._seconds = np.array([seconds_by_rows[count] for count in self._rows])
        while self._rows[-1] < max_rows:
            self._rows.append(2 * self._rows[-1])
            self._seconds = np.append(self._seconds, 2 * self._seconds[-1])
        self._keep_rising()

    def seconds(self, num_rows: int) -> float:
        return float(np.interp(num_rows, self._rows, self._seconds)) * max(1.0, num_rows / self._rows[-1])

    def observe(self, num_rows: int, seconds: float) -> None:
        surprise = min(max(seconds / self.seconds(num_rows), 1 / _MAX_SURPRISE), _MAX_SURPRISE)
        self._seconds *= surprise**_LEVEL_RATE
        self._seconds[min(bisect.bisect_left(self._rows, num_rows), len(self._rows) - 1)] *= surprise**_SHAPE_RATE
        self._keep_rising()

    def row_seconds(self, num_rows: int, count: int) -> np.ndarray:
        """What each of `count` further rows adds, along the curve's lower convex hull, so that it never falls."""
        corners = [num_rows, *(rows for rows in self._rows if num_rows < rows < num_rows + count), num_rows + count]
        heights = np.interp(corners, self._rows, self._seconds).tolist()
        added = np.empty(count)
        at = 0
        while at < len(corners) - 1:
            slope, end = min(
                ((heights[to] - heights[at]) / (corners[to] - corners[at]), to) for to in range(at + 1, len(corners))
            )
            added[corners[at] - num_rows : corners[end] - num_rows] = slope
            at = end
        return added

    def _keep_rising(self) -> None:
        self._seconds = np.minimum.accumulate(self._seconds[::-1])[::-1]

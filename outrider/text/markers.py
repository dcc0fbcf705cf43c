"""Finding fixed strings in text that arrives in pieces."""

import bisect
import re
from collections.abc import Iterable
from functools import cached_property


class Markers:
    """The leftmost marker wins, then the longest. Text that more input could turn into one is left undecided.

    `final` says that no more input comes.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._sorted = sorted(filter(None, markers))
        self._max_length = max(map(len, self._sorted), default=0)

    def search(self, text: str, start: int, final: bool) -> tuple[int, str]:
        """Where plain text ends, and the marker there, which is empty if there is none yet."""
        match = self._pattern.search(text, start)
        end, marker = (match.start(), match[0]) if match else (len(text), "")
        if not final and (partial := self.find_partial(text, start)) <= end:
            return partial, ""
        return end, marker

    def match(self, text: str, start: int, final: bool) -> str | None:
        """The marker right at `start`: empty if there is none, and None while that is undecided."""
        if not final and self._is_partial(text[start : start + self._max_length]):
            return None
        match = self._pattern.match(text, start)
        return match[0] if match else ""

    def find_partial(self, text: str, start: int = 0) -> int:
        """Where `text` ends in the first part of a marker, or else its length."""
        positions = range(max(start, len(text) - self._max_length + 1), len(text))
        return next((position for position in positions if self._is_partial(text[position:])), len(text))

    def _is_partial(self, text: str) -> bool:
        index = bisect.bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Compiled on first use: the scheduler needs only `find_partial`, for each request's stop strings."""
        return re.compile("|".join(map(re.escape, sorted(self._sorted, key=len, reverse=True))) or "(?!)")

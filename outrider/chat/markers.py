"""Finding fixed strings in text that arrives in pieces."""

import re
from collections.abc import Iterable

from outrider.text.detokenizer import Beginnings


class Markers:
    """The leftmost marker wins, then the longest. Text that more input could turn into one is left undecided.

    Both methods take `final`, which says that no more input comes.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        ordered = sorted(filter(None, markers), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, ordered)) or "(?!)")
        self._beginnings = Beginnings(ordered)
        self._max_length = len(ordered[0]) if ordered else 0

    def search(self, text: str, start: int, final: bool) -> tuple[int, str]:
        """Where plain text ends, and the marker there, which is empty if there is none yet."""
        match = self._pattern.search(text, start)
        end, marker = (match.start(), match[0]) if match else (len(text), "")
        if not final:
            for position in range(max(start, len(text) - self._max_length + 1), end + 1):
                if text[position:] in self._beginnings:
                    return position, ""
        return end, marker

    def match(self, text: str, start: int, final: bool) -> str | None:
        """The marker right at `start`: empty if there is none, and None while that is undecided."""
        if not final and text[start : start + self._max_length] in self._beginnings:
            return None
        match = self._pattern.match(text, start)
        return match[0] if match else ""

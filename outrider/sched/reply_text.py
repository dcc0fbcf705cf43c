"""Turns a reply's bytes into text as they come, and finds its stop string."""

import bisect
import codecs
from collections.abc import Iterable


class Beginnings:
    """The texts that more input could turn into one of `wholes`, without the cost of listing them."""

    def __init__(self, wholes: Iterable[str]) -> None:
        self._wholes = sorted(wholes)

    def __contains__(self, text: str) -> bool:
        index = bisect.bisect_right(self._wholes, text)
        return index < len(self._wholes) and self._wholes[index].startswith(text)


class ReplyText:
    """Holds back only an unfinished character, and text that may yet become a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops = stops
        self._beginnings = Beginnings(stops)
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._released: list[str] = []
        self._num_taken = 0

    def add(self, piece: bytes, may_stop: bool) -> str | None:
        """Returns the stop string that this piece completes, if any. Nothing may be added after one."""
        num_old = len(self._held)
        text = self._held + self._decoder.decode(piece)
        if may_stop and (match := self._first_match(text, num_old)):
            end, start = match
            self._decoder.reset()
            self._release(text[: end if self._include_stop else start], hold="")
            return text[start:end]
        places = range(len(text) if self._stops else 0)
        start = next((place for place in places if text[place:] in self._beginnings), len(text))
        self._release(text[:start], hold=text[start:])
        return None

    def flush(self) -> None:
        self._release(self._held + self._decoder.decode(b"", final=True), hold="")

    def take(self) -> str:
        """The text released since the last call."""
        first, self._num_taken = self._num_taken, len(self._released)
        return "".join(self._released[first:])

    def whole(self) -> str:
        return "".join(self._released)

    def _release(self, text: str, hold: str) -> None:
        self._released.append(text)
        self._held = hold

    def _first_match(self, text: str, num_old: int) -> tuple[int, int] | None:
        """End and start of the stop that ends first in the new text, the longest if several do."""
        starts = ((text.find(stop, max(0, num_old - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)

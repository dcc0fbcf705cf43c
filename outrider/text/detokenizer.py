"""Turns a reply's bytes into text as they come, and finds its stop string."""

import codecs
from typing import Literal

from outrider.text.markers import Markers
from outrider.text.reasoning import BLANKS, THINK_END, THINK_START, Reasoning

_THINK_END = Markers([THINK_END])


class IncrementalDetokenizer:
    """Holds back only an unfinished character, and text that may yet become a stop string or a reasoning marker.

    Stop strings apply from where the answer starts: after any reasoning, its markers and the blanks next to them.
    """

    def __init__(self, stops: list[str], include_stop: bool, reasoning: Reasoning = "none") -> None:
        self._reasoning: Reasoning | Literal["closed"] = reasoning if stops else "none"  # "none" once it has passed
        self._stops = stops
        self._stop_markers = Markers(stops)
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._num_searched = 0  # of the held characters: no stop string ends within these
        self._released: list[str] = []
        self._num_taken = 0

    @property
    def is_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, piece: bytes, may_stop: bool, is_last: bool = False) -> str | None:
        """Returns the stop string that this piece completes, if any. Nothing may be added after one."""
        self._held += self._decoder.decode(piece)
        if not may_stop:
            self._num_searched = len(self._held)
        if self._reasoning != "none" and not self._reach_answer(is_last):
            return None
        text = self._held
        if match := self._first_match(text, self._num_searched):
            end, start = match
            self._decoder.reset()
            self._release(text[: end if self._include_stop else start], hold="")
            return text[start:end]
        start = self._stop_markers.find_partial(text)
        self._release(text[:start], hold=text[start:])
        self._num_searched = len(self._held)
        return None

    def flush(self) -> None:
        self._release(self._held + self._decoder.decode(b"", final=True), hold="")

    def take(self) -> str:
        """The text released since the last call."""
        first, self._num_taken = self._num_taken, len(self._released)
        return "".join(self._released[first:])

    def whole(self) -> str:
        return "".join(self._released)

    def _reach_answer(self, is_last: bool) -> bool:
        """Releases what comes before the answer, and says whether the answer has begun."""
        if self._reasoning == "optional":
            start = self._held.lstrip(BLANKS)
            if start.startswith(THINK_START):
                self._reasoning = "open"
            elif is_last or not THINK_START.startswith(start):
                self._reasoning = "none"
        if self._reasoning == "open":
            thought, marker, rest = self._held.partition(THINK_END)
            if marker:
                self._reasoning = "closed"
            else:
                rest = thought[_THINK_END.find_partial(thought) :]
            self._release(self._held.removesuffix(rest), hold=rest)
        if self._reasoning == "closed":
            answer = self._held.lstrip(BLANKS)
            self._release(self._held.removesuffix(answer), hold=answer)
            self._reasoning = "none" if answer else "closed"
        return self._reasoning == "none"

    def _release(self, text: str, hold: str) -> None:
        self._num_searched = max(0, self._num_searched - len(text))
        self._released.append(text)
        self._held = hold

    def _first_match(self, text: str, num_old: int) -> tuple[int, int] | None:
        """End and start of the stop that ends first in the new text, the longest if several do."""
        starts = ((text.find(stop, max(0, num_old - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start) for start, stop in starts if start >= 0), default=None)

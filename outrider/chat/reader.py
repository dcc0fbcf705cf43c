"""Splitting a streamed reply into reasoning, text and tool calls."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial

from outrider.chat.formats import CallFormat, new_call_id
from outrider.outputs import Delta, ToolCallDelta
from outrider.text.markers import Markers
from outrider.text.reasoning import BLANKS, THINK_END, THINK_START, Reasoning

_THINK_START = Markers([THINK_START])
_IN_ARGUMENTS = Markers('{}"')
_IN_STRING = Markers(['"', '\\"', "\\\\"])


class ReplySyntax:
    """The markers that matter in each part of a reply. Calls are parsed exactly as the grammar spells them."""

    def __init__(
        self,
        reasoning: Reasoning,
        call_format: CallFormat | None,
        tool_names: Iterable[str],
        hidden_tokens: frozenset[str],
        answer_is_constrained: bool,
    ) -> None:
        self.reasoning = reasoning
        self.is_plain = reasoning == "none" and call_format is None
        self.hidden_tokens = hidden_tokens
        first_prefixes: dict[str, str] = {}
        next_prefixes: dict[str, str] = {}
        marked_prefixes: list[str] = []
        closings: list[str] = []
        if call_format:
            for name in tool_names:
                prefix = call_format.prefix(name)
                first_prefixes |= {opening + prefix: name for opening in call_format.openings}
                next_prefixes |= {ending + call_format.separator + prefix: name for ending in call_format.endings}
            marked_prefixes = [prefix for prefix in first_prefixes if prefix.startswith(call_format.marker)]
            closings = [ending + call_format.closing for ending in call_format.endings]
        self.name_of_prefix = first_prefixes | next_prefixes
        self.in_reasoning = Markers([THINK_END, *hidden_tokens])
        self.at_answer = Markers(first_prefixes)
        # A constrained answer is never followed by calls, and what it has in quotes is data.
        self.in_answer = Markers([*hidden_tokens, *(['"'] if answer_is_constrained else marked_prefixes)])
        self.after_arguments = Markers([*next_prefixes, *closings])


# Requests mostly repeat a few sets of tools, and a vocabulary can have a thousand control tokens to compile.
reply_syntax = lru_cache(maxsize=32)(ReplySyntax)


class ReplyReader:
    """Reads one sample. Each state consumes some text and says whether it can go on without more."""

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax = syntax
        first_state = {"none": self._at_answer, "open": self._in_reasoning, "optional": self._at_reply}
        self._state: Callable[[], bool] = first_state[syntax.reasoning]
        self._buffer = ""
        self._position = 0
        self._final = False
        # Blanks next to a marker are dropped, so they are held until we know what follows them.
        self._held_blanks: list[str] = []
        self._follows_marker = False
        self._num_calls = 0
        self._depth = 0  # of braces in arguments
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []

    def read(self, delta: Delta) -> Delta:
        if self._syntax.is_plain:
            return delta
        self._buffer = self._buffer[self._position :] + delta.text
        self._position = 0
        self._final = delta.finish_reason is not None
        self._text, self._reasoning, self._calls = [], [], []
        while self._position < len(self._buffer) and self._state():
            pass
        if self._final:
            (self._reasoning if self._state == self._in_reasoning else self._text).extend(self._held_blanks)
            self._held_blanks = []
        calls = [replace(call, arguments="".join(pieces)) for call, pieces in self._calls]
        return replace(delta, text="".join(self._text), reasoning="".join(self._reasoning), tool_calls=calls)

    def _at_reply(self) -> bool:
        marker = self._match_after_blanks(_THINK_START)
        if marker:
            self._pass_marker(self._in_reasoning)
        elif marker is not None:
            self._state = self._at_answer
        return marker is not None

    def _in_reasoning(self) -> bool:
        plain, marker = self._search(self._syntax.in_reasoning)
        self._write(self._reasoning, plain)
        if marker == THINK_END:
            self._pass_marker(self._at_answer)
        return bool(marker)

    def _at_answer(self) -> bool:
        return self._start_call_or_answer(self._match_after_blanks(self._syntax.at_answer))

    def _in_answer(self) -> bool:
        plain, marker = self._search(self._syntax.in_answer)
        self._write(self._text, plain)
        if marker == '"':
            self._write(self._text, marker)
            self._state = partial(self._in_string, lambda text: self._write(self._text, text), self._in_answer)
        elif marker in self._syntax.name_of_prefix:
            self._start_call(marker)
        return bool(marker)

    def _in_arguments(self) -> bool:
        plain, marker = self._search(_IN_ARGUMENTS)
        self._write_arguments(plain + marker)
        if marker == '"':
            self._state = partial(self._in_string, self._write_arguments, self._in_arguments)
        elif marker:
            self._depth += 1 if marker == "{" else -1
            if self._depth <= 0:
                self._state = self._after_arguments
        return bool(marker)

    def _in_string(self, write: Callable[[str], None], next_state: Callable[[], bool]) -> bool:
        plain, marker = self._search(_IN_STRING)
        write(plain + marker)
        if marker == '"':
            self._state = next_state
        return bool(marker)

    def _after_arguments(self) -> bool:
        return self._start_call_or_answer(self._match(self._syntax.after_arguments))

    def _start_call_or_answer(self, marker: str | None) -> bool:
        if marker in self._syntax.name_of_prefix:
            self._start_call(marker)
        elif marker is not None:
            self._state = self._in_answer
        return marker is not None

    def _start_call(self, prefix: str) -> None:
        self._calls.append((ToolCallDelta(self._num_calls, new_call_id(), self._syntax.name_of_prefix[prefix]), []))
        self._num_calls += 1
        self._depth = 0
        self._pass_marker(self._in_arguments)

    def _pass_marker(self, state: Callable[[], bool]) -> None:
        self._held_blanks = []
        self._follows_marker = True
        self._state = state

    def _search(self, markers: Markers) -> tuple[str, str]:
        end, marker = markers.search(self._buffer, self._position, self._final)
        plain = self._buffer[self._position : end]
        self._position = end + len(marker)
        return plain, marker

    def _match(self, markers: Markers) -> str | None:
        marker = markers.match(self._buffer, self._position, self._final)
        self._position += len(marker or "")
        return marker

    def _match_after_blanks(self, markers: Markers) -> str | None:
        rest = self._buffer[self._position :].lstrip(BLANKS)
        start = len(self._buffer) - len(rest)
        self._write(self._text, self._buffer[self._position : start])
        self._position = start
        return self._match(markers) if rest else None

    def _write(self, output: list[str], text: str) -> None:
        if self._follows_marker:
            text = text.lstrip(BLANKS)
        if body := text.rstrip(BLANKS):
            output += [*self._held_blanks, body]
            self._held_blanks = []
            self._follows_marker = False
        self._held_blanks.append(text[len(body) :])

    def _write_arguments(self, text: str) -> None:
        if text:
            if not self._calls:
                self._calls.append((ToolCallDelta(self._num_calls - 1), []))
            self._calls[-1][1].append(text)

"""Rules for JSON strings: patterns, formats and lengths together, with escapes."""

from collections.abc import Iterator
from functools import partial

import xgrammar

from outrider.class_schemas import IPV4_PATTERN
from outrider.grammar.ebnf import Alternative, Rules, character_class, literal
from outrider.grammar.json_schema import automata
from outrider.grammar.json_schema.automata import ANY_CHARACTER, ANY_TEXT, Automaton, Ranges
from outrider.grammar.json_schema.branches import Branch, Not

# A rule for each count gives exact lengths and quick masks, but costs a scan of the vocabulary to compile.
MAX_COUNTED_LENGTH = 128
_MAX_COUNTING_RULES = 512

QUOTE = literal('"')
_NOT_PLAIN: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0xD800, 0xDFFF))
_PLAIN = r'[^"\\\u0000-\u001f\ud800-\udfff]'
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_HEX = "[0-9a-fA-F]"
_ESCAPE_TAILS = [  # surrogates come only in pairs, so that a reply decodes to valid Unicode
    [r'["\\/bfnrt]'],
    ['"u" [0-9a-ce-fA-CE-F]', _HEX, _HEX, _HEX],
    ['"u" [dD] [0-7]', _HEX, _HEX],
    ['"u" [dD] [89abAB]', _HEX, _HEX, literal("\\u"), "[dD] [c-fC-F]", _HEX, _HEX],
]

# xgrammar's own formats cannot be combined with other keywords. These stand in when they have to be.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_GROUP = _HEX + "{1,4}"


def _groups(low: int, high: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(low - 1, 0)},{high - 1}}}){'' if low else '?'}" if high else ""


_SHORT_IPV6 = "|".join(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))
_IPV6 = f"({_groups(8, 8)}|{_SHORT_IPV6}|::ffff:{IPV4_PATTERN})"
_IPV4_PREFIX, _IPV6_PREFIX = r"(/([12]?\d|3[0-2]))?", r"(/([1-9]?\d|1[01]\d|12[0-8]))?"
_COUNT = r"\d{1,6}"  # more would overflow a timedelta
_CLOCK = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_HOST = r"[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}",
    "hostname": _HOST,
    "duration": f"P({_DAYS}({_CLOCK})?|{_CLOCK}|{_COUNT}W)",
    "ipv4": IPV4_PATTERN,
    "ipv6": _IPV6,
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%{_HEX}{{2}})*",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    # pydantic's own
    "ipvanyaddress": f"({IPV4_PATTERN}|{_IPV6})",
    **{f"ipv4{noun}": IPV4_PATTERN + _IPV4_PREFIX for noun in ("interface", "network")},
    **{f"ipv6{noun}": _IPV6 + _IPV6_PREFIX for noun in ("interface", "network")},
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
}
# xgrammar's others allow too much, such as February 31 and an octet with a leading zero.
_XGRAMMAR_FORMATS = {"email", "hostname", "uri", "uuid", "uri-reference", "uri-template", "json-pointer"}
_FORMATS = {*_FORMAT_PATTERNS, *_XGRAMMAR_FORMATS}
_OTHER_KEYWORDS: list[str | Not] = ["pattern", "minLength", "maxLength", Not.PATTERN, Not.ENUM]


class StringRules:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def value(self, branch: Branch) -> Alternative:
        formats = [name for name in branch.all("format") if name in _FORMATS]
        if formats and formats[0] in _XGRAMMAR_FORMATS and not any(map(branch.all, _OTHER_KEYWORDS)):
            return [self._rules.embed(xgrammar.Grammar.from_json_schema({"type": "string", "format": formats[0]}))]
        return self.string(self.automaton(branch), branch)

    def automaton(self, branch: Branch) -> Automaton:
        formats = [f"^{_FORMAT_PATTERNS[name]}$" for name in branch.all("format") if name in _FORMAT_PATTERNS]
        automaton = ANY_TEXT
        for pattern in branch.all("pattern") or formats:
            found = automata.searching(pattern)
            automaton = found if automaton is ANY_TEXT else automaton & found
        for pattern in branch.all(Not.PATTERN):
            automaton -= automata.searching(pattern)
        for values in branch.all(Not.ENUM):
            automaton -= automata.one_of(value for value in values if isinstance(value, str))
        return automaton

    def string(self, automaton: Automaton, branch: Branch) -> Alternative:
        """A quoted string that `automaton` accepts and whose length `branch` allows."""
        low, high = branch.count_range("Length")
        highs = [high, *map(automata.longest_match, branch.all("pattern"))]
        high = min((bound for bound in highs if bound is not None), default=None)
        if high is not None and low > high:
            return [self._rules.rule("nothing", list)]
        if high is not None and high >= min(2**31 - 1, _longest(automaton)):
            high = None
        if automaton is ANY_TEXT and low > MAX_COUNTED_LENGTH:
            # xgrammar counts this exact shape quickly at any length, but it has no room for escapes.
            counted = [QUOTE, f"{_PLAIN}{{{low},{'' if high is None else high}}}", QUOTE]
            return [self._rules.rule(("long", low, high), lambda: [counted])]
        if high is None or _is_cheap_to_count(automaton, high):
            return [QUOTE, self._rest(automaton, 0, low, high, QUOTE)]
        # xgrammar's budget counts an escape as several characters, which errs on the valid side.
        body = self._rest(automaton, 0, low, None, "")
        return [QUOTE, self._rules.rule((body, high), lambda: [[body]], f"max_chars={high}", before=QUOTE), QUOTE]

    def _rest(self, automaton: Automaton, state: int, low: int, high: int | None, closer: str) -> str:
        """From `state`, between `low` and `high` more characters and then `closer`."""
        if automaton.accepts_anything_from(state):
            automaton, state = ANY_TEXT, 0
        key = (automaton, state, low, high, closer)
        return self._rules.rule(key, partial(self._steps, *key), before="" if closer else QUOTE)

    def _steps(self, automaton: Automaton, state: int, low: int, high: int | None, closer: str) -> Iterator[list[str]]:
        if state in automaton.accepting and low == 0:
            yield [closer]
        if high != 0:
            for target, ranges in automaton.edges[state].items():
                rest = self._rest(automaton, target, max(low - 1, 0), high and high - 1, closer)
                yield from ([*spelling, rest] for spelling in self._spellings(ranges))

    def _spellings(self, ranges: Ranges) -> Iterator[list[str]]:
        backslash = literal("\\")
        if ranges == ANY_CHARACTER:
            yield [_PLAIN]
            yield [backslash, self._rules.rule("escape", lambda: _ESCAPE_TAILS)]
            return
        plain = automata.invert(automata.invert(ranges) + _NOT_PLAIN)
        letters = [ord(letter) for raw, letter in _SHORT_ESCAPES.items() if automata.contains(ranges, ord(raw))]
        if plain:
            yield [character_class(plain)]
        if letters:
            yield [backslash, character_class(automata.merge((code, code) for code in letters))]
        if ranges and not plain and not letters:
            yield [literal(f"\\u{ranges[0][0]:04x}")]


def _is_cheap_to_count(automaton: Automaton, length: int) -> bool:
    states, num_rules = {0}, 0
    for _ in range(min(length, MAX_COUNTED_LENGTH + 1)):
        states = {target for state in states for target in automaton.edges[state]}
        num_rules += len(states)
    return length <= MAX_COUNTED_LENGTH and num_rules <= _MAX_COUNTING_RULES


def _longest(automaton: Automaton) -> float:
    states = {0}
    for length in range(len(automaton.edges)):
        states = {target for state in states for target in automaton.edges[state]}
        if not states:
            return length
    return float("inf")

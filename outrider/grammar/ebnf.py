"""Writing and editing grammars in xgrammar's EBNF."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import xgrammar

from outrider.grammar.json_schema.automata import Ranges

Alternative = Sequence[str]  # rule names, and expressions that name no rule which may lack alternatives

_QUOTED = r'"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]'
_PLAIN_RULE = re.compile(r"^([\w.-]+)(\S*) ::= (\(.*)$", re.MULTILINE)


class Rules:
    """A grammar under construction. A rule with no alternatives matches nothing, and so do its users."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: dict[Hashable, str] = {}
        self._alternatives: dict[str, list[Alternative]] = {}
        self._decorations: dict[str, tuple[str, str]] = {}
        self._pending: list[tuple[str, Callable[[], Iterable[Alternative]]]] = []
        self._embedded: dict[str, str] = {}

    def rule(
        self, key: Hashable, alternatives: Callable[[], Iterable[Alternative]], attribute: str = "", before: str = ""
    ) -> str:
        """The name of the rule for `key`. Its alternatives are built later, so rules may be recursive.

        `before` is what always follows the rule. It lets xgrammar precompute more of each mask while compiling.
        """
        if key not in self._names:
            name = self._names[key] = f"{self._prefix}{len(self._names)}"
            self._decorations[name] = (attribute and f"[{attribute}]", before and f" (={before})")
            self._pending.append((name, alternatives))
        return self._names[key]

    def embed(self, grammar: xgrammar.Grammar) -> str:
        """The name of a rule that matches `grammar`, which must have no macros."""
        source = text_of(grammar)
        prefix = f"{self._prefix}part{len(self._embedded)}_"
        name = self.rule(source, lambda: [[prefix + "root"]])
        renamed = re.sub(rf"{_QUOTED}|([A-Za-z_]\w*)", lambda m: prefix + m[1] if m[1] else m[0], source)
        self._embedded.setdefault(name, renamed)
        return name

    def finish(self) -> set[str]:
        """Builds the pending rules, and returns the names of those that match nothing."""
        while self._pending:
            name, alternatives = self._pending.pop()
            self._alternatives[name] = list(alternatives())
        return _endless(self._alternatives)

    def render(self, roots: list[str], endless: set[str]) -> str:
        """The rules that `roots` need, less every alternative that would lead a reply into a dead end."""
        needed, seen, lines = list(dict.fromkeys(roots)), set(roots), []
        for name in needed:
            alternatives = [option for option in self._alternatives[name] if endless.isdisjoint(option)]
            attribute, lookahead = self._decorations[name]
            body = " | ".join(dict.fromkeys(" ".join(filter(None, option)) or '""' for option in alternatives))
            lines += [f"{name}{attribute} ::= {body}{lookahead}\n", self._embedded.get(name, "")]
            for symbol in (symbol.partition("{")[0] for option in alternatives for symbol in option):
                if symbol in self._alternatives and symbol not in seen:
                    seen.add(symbol)
                    needed.append(symbol)
        return "".join(lines)


def literal(text: str) -> str:
    return '"' + "".join(_escape(ord(character)) for character in text) + '"'


def character_class(ranges: Ranges) -> str:
    return "[" + "".join(_escape(low) + ("" if low == high else "-" + _escape(high)) for low, high in ranges) + "]"


def text_of(grammar: xgrammar.Grammar) -> str:
    return widen_hex_escapes(str(grammar))


def widen_hex_escapes(source: str) -> str:
    # xgrammar prints "éa" as "\xe9a", but reads all three hex digits as one character.
    return re.sub(r"\\x([0-9a-fA-F]{2})|\\.", lambda m: rf"\u00{m[1]}" if m[1] else m[0], source)


def replace_literals(source: str, replace: Callable[[str], str | None]) -> str:
    """Puts the expression `replace(text)`, if any, for each literal outside the macros of a `text_of` result."""

    def in_symbol(symbol: re.Match[str]) -> str:
        is_literal = symbol[0].startswith('"')
        return (is_literal and replace(symbol[0][1:-1].encode().decode("unicode_escape"))) or symbol[0]

    return _PLAIN_RULE.sub(lambda rule: f"{rule[1]}{rule[2]} ::= {re.sub(_QUOTED, in_symbol, rule[3])}", source)


def endless_rules(source: str) -> set[str]:
    """The rules of a `text_of` result that no finite text matches."""
    alternatives: dict[str, list[Alternative]] = {}
    for name, _, body in _PLAIN_RULE.findall(source):
        required = re.sub(rf"{_QUOTED}|[\w.-]+\{{0,", "", body).partition("(=")[0]
        alternatives[name] = [re.findall(r"[\w.-]+", option) for option in required.split("|")]
    return _endless(alternatives)


def _endless(alternatives: Mapping[str, list[Alternative]]) -> set[str]:
    users = defaultdict(set)
    for name, options in alternatives.items():
        for symbol in {symbol for option in options for symbol in option}:
            users[symbol].add(name)
    endless, pending = set(alternatives), list(alternatives)
    while pending:
        name = pending.pop()
        if name in endless and any(endless.isdisjoint(option) for option in alternatives[name]):
            endless.remove(name)
            pending += users[name]
    return endless


def _escape(code: int) -> str:
    if code < 0x80 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

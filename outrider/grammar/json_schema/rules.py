"""Turns a JSON Schema into a grammar. Where the two must differ, the grammar is the narrower if it can be."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

from outrider.grammar.ebnf import Alternative, Rules, literal
from outrider.grammar.json_schema import automata
from outrider.grammar.json_schema.branches import Branch, Not, SchemaNormalizer
from outrider.grammar.json_schema.numbers import number_alternatives
from outrider.grammar.json_schema.schema import Document, Schema
from outrider.grammar.json_schema.strings import QUOTE, StringRules

MAX_WHITESPACE = 16
_MAX_NAME_STATES = 256  # spent on keeping an extra key from repeating a named one
_MAX_NAME_STATES_IN_ALL = 2048  # each costs a scan of the vocabulary, so later objects compare only first letters
_MAX_COUNTED_ITEMS = 128
_MAX_UNIQUE_VALUES = 8  # unique items need a rule for each subset
_PUNCTUATION = r"[,:}\]]"
_NUMBER_START = r"[0-9\-]"


def json_rules(parts: Sequence[tuple[Document, int | None]]) -> tuple[list[str], str]:
    """The first rule of each document, and the EBNF. With no bound on whitespace, the layout is that of `json.dumps`.

    Documents share their common rules, because xgrammar's time to compile grows with the square of the rule count.
    """
    rules = Rules("outrider_")
    builders = [_JsonRules(document, rules, max_whitespace) for document, max_whitespace in parts]
    endless = rules.finish()
    for builder in builders:
        if builder.root in endless:
            raise builder.refusal(endless)
    roots = [builder.root for builder in builders]
    return roots, rules.render(roots, endless)


class _JsonRules:
    def __init__(self, document: Document, rules: Rules, max_whitespace: int | None) -> None:
        self._document = document
        self._max_whitespace = max_whitespace
        self._rules = rules
        self._normalizer = SchemaNormalizer(document)
        self._strings = StringRules(rules)
        self._needs: dict[str, list[tuple[str, Sequence[Schema]]]] = {}  # the required properties of each value
        self._num_name_states = 0
        self.root = self._value([document.root], lead=None)

    def refusal(self, endless: set[str]) -> Exception:
        """Names the innermost required schema that no value meets."""
        name, culprit = self.root, self._document.root
        while causes := [need for need in self._needs.pop(name, []) if need[0] in endless]:
            name, schemas = causes[0]
            culprit = next((schema for schema in schemas if isinstance(schema, dict)), culprit)
        return self._document.refusal(culprit, "no value meets all of its keywords")

    def _space(self, before: str, fixed: str = "") -> str:
        """Whitespace ahead of `before`. Sharing these rules keeps the compiled grammar small."""

        def up_to(count: int) -> str:
            return self._rules.rule(
                ("space", before, count),
                lambda: [[""], [r"[ \n\r\t]", up_to(count - 1) if count > 1 else ""]],
                before=before,
            )

        if self._max_whitespace is None:
            return literal(fixed) if fixed else ""
        return up_to(self._max_whitespace) if self._max_whitespace > 0 else ""

    def _mark(self, punctuation: str) -> list[str]:
        return [self._space(_PUNCTUATION), literal(punctuation)]

    def _value(self, schemas: Sequence[Schema], lead: str | None = " ") -> str:
        """A value that meets all `schemas`, after whitespace unless `lead` is None. A fixed layout puts `lead`."""
        distinct = {id(schema): schema for schema in schemas if schema is not True and schema != {}}
        key = ("value", tuple(sorted(distinct)), self._max_whitespace)

        def alternatives() -> Iterator[Alternative]:
            for branch in self._normalizer.branches(distinct.values()):
                try:
                    for start, symbols in self._alternatives(branch, name):
                        yield ["" if lead is None else self._space(start, lead), *symbols]
                except automata.TooManyStatesError:
                    culprit = next((node for node in branch.nodes if "pattern" in node), branch.nodes[0])
                    raise self._document.refusal(culprit, "its patterns are too complex") from None

        if self._max_whitespace is not None and lead is not None:
            lead = ""
        name = self._rules.rule((key, lead), alternatives)
        return name

    def _alternatives(self, branch: Branch, name: str) -> Iterator[tuple[str, Alternative]]:
        """Each way to write a value, with an expression for how it starts."""
        values = self._normalizer.listed_values(branch)
        kinds = branch.intended_kinds if values is None else []
        forbidden = [value for values in branch.all(Not.ENUM) for value in values]
        for kind, options in (("boolean", (True, False)), ("null", (None,))):
            if kind in kinds:
                values = [*(values or []), *(v for v in options if not any(v is other for other in forbidden))]
        yield from map(self._constant, values or [])
        if "string" in kinds:
            yield QUOTE, self._strings.value(branch)
        if "integer" in kinds or "number" in kinds:
            for symbols in number_alternatives(self._rules, self._document, branch):
                yield _NUMBER_START, symbols
        if "array" in kinds:
            yield '"["', ['"["', self._array(branch)]
        if "object" in kinds:
            needs = map(branch.property_schemas, branch.required)
            self._needs[name] = [(self._value(schemas), schemas) for schemas in needs]
            yield '"{"', ['"{"', self._object(branch)]

    def _constant(self, value: Any) -> tuple[str, Alternative]:
        text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()  # a lone surrogate
        start = text if text.isalpha() else text[0]
        return _NUMBER_START if start in "-0123456789" else literal(start), [literal(text)]

    def _array(self, branch: Branch) -> str:
        """What follows the opening bracket."""
        low, high = branch.count_range("Items")
        layouts = [_item_layout(node) for node in branch.nodes]
        num_prefix_items = max((len(prefix) for prefix, _ in layouts), default=0)
        if high is None and num_prefix_items and all(rest is None for _, rest in layouts):
            high = max(low, num_prefix_items)  # as with keys, offer no items that the schema does not describe
        contained = branch.all("contains") if 0 not in branch.all("minContains") else []
        num_contained = int(max(branch.all("minContains"), default=1)) if contained else 0
        low, num_prefix_items = max(low, num_contained), max(num_prefix_items, num_contained)
        identity = object()

        def schemas_at(index: int) -> list[Schema]:
            own = [prefix[index] if index < len(prefix) else rest for prefix, rest in layouts]
            return [schema for schema in own if schema is not None] + (contained if index < num_contained else [])

        pool = self._unique_values(schemas_at(0)) if any(branch.all("uniqueItems")) and not num_prefix_items else None

        def after(count: int, used: frozenset[int] = frozenset()) -> str:
            return self._rules.rule((identity, count, used), partial(steps, count, used))

        def steps(count: int, used: frozenset[int]) -> Iterator[Alternative]:
            if count >= low:
                yield self._mark("]")
            if high is not None and count >= high:
                return
            comma, lead = (self._mark(","), " ") if count else ([], "")
            if pool is not None:
                for index, (start, symbols) in enumerate(map(self._constant, pool)):
                    if index not in used:
                        yield [*comma, self._space(start, lead), *symbols, after(count + 1, used | {index})]
                return
            item = [*comma, self._value(schemas_at(count), lead)]
            if count < max(num_prefix_items, 1) or (high is not None and high <= _MAX_COUNTED_ITEMS):
                yield [*item, after(count + 1)]
            elif high is None and low <= _MAX_COUNTED_ITEMS:
                yield [*item, after(count + (count < low))]
            else:
                more = self._rules.rule((identity, "more"), lambda: [item])
                bounds = f"{max(low - count - 1, 0)},{'' if high is None else min(high, 2**31 - 1) - count - 1}"
                yield [more, f"{more}{{{bounds}}}", *self._mark("]")]

        return after(0) if high is None or low <= high else self._rules.rule("nothing", list)

    def _unique_values(self, schemas: list[Schema]) -> list[Any] | None:
        values: list[Any] = []
        for branch in self._normalizer.branches(schemas):
            listed = self._normalizer.listed_values(branch)
            if listed is None or len(values) + len(listed) > _MAX_UNIQUE_VALUES:
                return None
            for value in listed:
                if not self._document.accepts({"enum": values}, value):
                    values.append(value)
        return values

    def _object(self, branch: Branch) -> str:
        """What follows the opening brace: the named properties in order, then any others."""
        low, high = branch.count_range("Properties")
        names, required = branch.names, set(branch.required)
        last_required = max((index for index, name in enumerate(names) if name in required), default=-1)
        extras = list(self._extra_members(branch))
        if high is not None and not extras and high >= len(names):
            high = None
        max_count = max(low, 1) if high is None else high
        identity = object()

        def after(index: int, count: int) -> str:
            return self._rules.rule((identity, "after", index, count), partial(close_or_continue, index, count))

        def member(index: int, count: int) -> str:
            return self._rules.rule((identity, "member", index, count), partial(members, index, count))

        def close_or_continue(index: int, count: int) -> Iterator[Alternative]:
            if index > last_required and count >= low:
                yield self._mark("}")
            if high is None or count < high:
                separator = [*self._mark(","), self._space(QUOTE, " ")] if count else [self._space(QUOTE)]
                yield [*separator, member(index, count)]

        def members(index: int, count: int) -> Iterator[Alternative]:
            new_count = min(count + 1, max_count)
            if index == len(names):
                yield from ([*extra, after(index, new_count)] for extra in extras)
                return
            name = names[index]
            if all(self._document.accepts(schema, name) for schema in branch.all("propertyNames")):
                value = self._value(branch.property_schemas(name))
                yield [*self._constant(name)[1], *self._mark(":"), value, after(index + 1, new_count)]
            if name not in required:
                yield [member(index + 1, count)]

        return after(0, 0) if high is None or low <= high else self._rules.rule("nothing", list)

    def _extra_members(self, branch: Branch) -> Iterator[Alternative]:
        patterns = branch.key_patterns
        sizes = range(0 if branch.is_open else 1, 3 if len(patterns) <= 4 else 2)
        for matched in (matched for size in sizes for matched in combinations(patterns, size)):
            schemas = branch.property_schemas(None, matched)
            if any(schema is False for schema in schemas):
                continue
            for key in self._normalizer.branches([*branch.all("propertyNames"), {"type": "string"}]):
                if key.all("enum") or key.all("const"):
                    continue
                keys = self._strings.automaton(Branch((*key.nodes, *({"pattern": pattern} for pattern in matched))))
                for pattern in patterns:
                    if pattern not in matched:
                        keys -= automata.searching(pattern)
                if branch.names:
                    is_spent = self._num_name_states > _MAX_NAME_STATES_IN_ALL
                    named = automata.one_of(branch.names, 1 if is_spent else _MAX_NAME_STATES)
                    self._num_name_states += len(named.edges)
                    keys -= named
                yield [*self._strings.string(keys, key), *self._mark(":"), self._value(schemas)]


def _item_layout(node: dict[str, Any]) -> tuple[list[Schema], Schema | None]:
    """The schemas of the first items, and the schema of all others if there is one."""
    if isinstance(node.get("items"), list):
        return node["items"], node.get("additionalItems")
    return node.get("prefixItems", []), node.get("items")

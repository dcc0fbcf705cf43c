"""Rewrites references and combinators into alternatives, each a plain list of keywords that must all hold."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import combinations, islice
from typing import Any

from outrider.grammar.json_schema.discriminators import is_discriminated
from outrider.grammar.json_schema.schema import Document, Schema

MAX_BRANCHES = 1024
# The matcher follows overlapping branches side by side, so splits that the author did not spell out stop here.
MAX_IMPLIED_BRANCHES = 16
_PROBE_DEPTH = 3  # how far into required properties to look for the reason that two schemas exclude each other

# "number" stands for the numbers that are not integers.
_KEYWORDS_OF_KIND = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength", "format"},
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_OPPOSITE_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
_NOT_NEGATED = {"multipleOf", "uniqueItems", "contains", "prefixItems", "patternProperties", "propertyNames", "if"} | {
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems")
}


class Not(Enum):
    """Keywords that negation produces. They are not strings, so no author's schema can hold them."""

    TYPE = auto()
    ENUM = auto()
    PATTERN = auto()


@dataclass(frozen=True)
class Branch:
    nodes: tuple[dict[Any, Any], ...] = ()  # all hold; their references and combinators are already accounted for
    excluded: tuple[Schema, ...] = ()  # none may hold

    def all(self, keyword: str | Not) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def count_range(self, noun: str) -> tuple[int, int | None]:
        highs = self.all(f"max{noun}")
        return int(max(self.all(f"min{noun}"), default=0)), int(min(highs)) if highs else None

    @cached_property
    def kinds(self) -> list[str]:
        kinds = list(_KEYWORDS_OF_KIND)
        for types in self.all("type"):
            kinds = [kind for kind in kinds if kind in _kinds_of(types)]
        for types in self.all(Not.TYPE):
            kinds = [kind for kind in kinds if kind not in _kinds_of(types)]
        return kinds

    @cached_property
    def intended_kinds(self) -> list[str]:
        """An author who gives `properties` and no `type` wants an object, though any other value is valid."""
        hinted = [kind for kind in self.kinds if any(self.all(keyword) for keyword in _KEYWORDS_OF_KIND[kind])]
        return hinted if hinted and not self.all("type") else self.kinds

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.all("required") for name in names))

    @cached_property
    def names(self) -> list[str]:
        """The properties that are named anywhere, in the order in which a reply gives them."""
        listed = [sub.get("enum", []) for sub in self.all("propertyNames") if isinstance(sub, dict)]
        groups = [*self.all("properties"), self.required, *listed]
        return list(dict.fromkeys(name for group in groups for name in group if isinstance(name, str)))

    @cached_property
    def key_patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for patterns in self.all("patternProperties") for pattern in patterns))

    @cached_property
    def is_open(self) -> bool:
        """Whether to offer keys that no name or pattern covers. Unasked, they only invite rambling."""
        stated = self.all("additionalProperties") or self.all("unevaluatedProperties")
        if stated:
            return all(schema is not False for schema in stated)
        if self.key_patterns:
            return False
        return not any(self.all("properties")) or self.count_range("Properties")[0] > len(self.names)

    def property_schemas(self, name: str | None, patterns: Sequence[str] = ()) -> list[Schema]:
        """What applies to the property `name`, or to an unnamed one whose key matches just `patterns`."""
        if name is not None:
            patterns = [pattern for pattern in self.key_patterns if re.search(pattern, name)]
        schemas, is_evaluated = [], False
        for node in self.nodes:
            own = [sub for pattern, sub in node.get("patternProperties", {}).items() if pattern in patterns]
            if name in node.get("properties", {}):
                own.append(node["properties"][name])
            is_evaluated |= bool(own) or "additionalProperties" in node
            schemas += own or [node.get("additionalProperties", True)]
        return schemas if is_evaluated else self.all("unevaluatedProperties")


class SchemaNormalizer:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._negations: dict[int, dict[str, Schema]] = {}  # one object for each, so that recursion is noticed

    def branches(self, schemas: Iterable[Schema], depth: int = _PROBE_DEPTH) -> list[Branch]:
        """The ways to meet all of `schemas`."""
        branches = [Branch()]
        for schema in schemas:
            branches = self._conjoin(branches, schema)
        if depth <= 0:
            return branches
        return [narrowed for branch in branches for narrowed in self._apply_exclusions(branch, depth - 1)]

    def listed_values(self, branch: Branch) -> list[Any] | None:
        """The values of `enum` or `const` that meet every other keyword too. None if the branch has neither."""
        lists = [[value] for value in branch.all("const")] + branch.all("enum")
        if not lists:
            return None
        # Leaving out the list that the values come from keeps a long one from taking quadratic time.
        nodes = [
            {key: value for key, value in node.items() if key not in _COMBINATORS and value is not lists[0]}
            for node in branch.nodes
        ]
        forbidden = [{"enum": values} for values in branch.all(Not.ENUM)]
        forbidden += [{"type": types} for types in branch.all(Not.TYPE)]
        forbidden += [{"pattern": pattern} for pattern in branch.all(Not.PATTERN)]
        return [
            value
            for value in lists[0]
            if all(self._document.accepts(node, value) for node in nodes)
            and not any(self._document.accepts(schema, value) for schema in (*forbidden, *branch.excluded))
        ]

    def _conjoin(self, branches: list[Branch], schema: Schema, trail: tuple[int, ...] = ()) -> list[Branch]:
        if isinstance(schema, bool):
            return branches if schema else []
        if id(schema) in trail:  # a reference that comes back without consuming anything
            return []
        trail = (*trail, id(schema))
        if "$ref" in schema and self._document.ignores_ref_siblings:
            return self._conjoin(branches, self._document.target_of(schema), trail)

        def either(options: Iterable[Schema]) -> list[Branch]:
            result: list[Branch] = []
            for option in options:
                result += self._conjoin(branches, option, trail)
                if len(result) > MAX_BRANCHES:
                    raise self._document.refusal(schema, f"its combinators give over {MAX_BRANCHES} alternatives")
            return result

        excluded = (schema["not"],) if "not" in schema else ()
        branches = [Branch((*branch.nodes, schema), branch.excluded + excluded) for branch in branches]
        branches = [branch for branch in branches if branch.kinds]
        for part in self._conjuncts(schema):
            branches = self._conjoin(branches, part, trail)
        if "anyOf" in schema:
            branches = either(schema["anyOf"])
        if "oneOf" in schema:
            branches = either(self._exclusive_options(schema))
        for options in self._conditionals(schema):
            if len(branches) < MAX_IMPLIED_BRANCHES:
                branches = either(options)
        return branches

    def _exclusive_options(self, schema: dict[str, Any]) -> Iterable[Schema]:
        options = schema["oneOf"]
        if is_discriminated(self._document, schema):
            return options
        return (
            {"allOf": [option], "not": {"anyOf": options[:index] + options[index + 1 :]}}
            for index, option in enumerate(options)
        )

    def _conjuncts(self, schema: dict[str, Any]) -> list[Schema]:
        return [*([self._document.target_of(schema)] if "$ref" in schema else []), *schema.get("allOf", [])]

    def _conditionals(self, schema: dict[str, Any]) -> Iterator[list[Schema]]:
        if "if" in schema:
            yield [
                {"allOf": [schema["if"], schema.get("then", True)]},
                {"not": schema["if"], "allOf": [schema.get("else", True)]},
            ]
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in schema.get(keyword, {}).items():
                consequence = {"required": needs} if isinstance(needs, list) else needs
                yield [{"properties": {name: False}}, {"required": [name], "allOf": [consequence]}]

    def _apply_exclusions(self, start: Branch, depth: int) -> list[Branch]:
        """Narrows a branch until no excluded schema can hold, as far as that can be expressed."""
        narrowed: list[Branch] = []
        pending = [(start, frozenset[int]())]
        while pending:
            branch, handled = pending.pop()
            if not branch.excluded or branch.all("enum") or branch.all("const"):  # values are filtered one by one
                narrowed.append(branch)
                continue
            schema, branch = branch.excluded[0], replace(branch, excluded=branch.excluded[1:])
            options = [branch] if id(schema) in handled else self._without(branch, schema, depth)
            room = max(1, MAX_IMPLIED_BRANCHES - len(narrowed) - len(pending))
            handled |= {id(schema)} if isinstance(schema, dict) and "$ref" in schema else set()
            pending += [(option, handled) for option in reversed(options[:room])]
        return narrowed

    def _without(self, branch: Branch, schema: Schema, depth: int) -> list[Branch]:
        if isinstance(schema, bool):
            return [] if schema else [branch]
        if schema.keys() == {"anyOf"}:
            return [replace(branch, excluded=(*schema["anyOf"], *branch.excluded))]
        overlaps = self._conjoin([Branch(branch.nodes)], schema)
        if not branch.is_open and not branch.key_patterns:
            overlaps = [both for both in overlaps if both.kinds != ["object"] or {*both.required} <= {*branch.names}]
        if not any(self._may_hold(both, depth) for both in overlaps):
            return [branch]
        options = [
            option
            for violation in self._violations(schema, branch)
            for option in self._conjoin([branch], violation)
            if self._may_hold(option, depth)
        ]
        is_left_to_check = not options and not _NOT_NEGATED.isdisjoint(schema)
        return [branch] if is_left_to_check else options

    def _may_hold(self, branch: Branch, depth: int) -> bool:
        values = self.listed_values(branch)
        if values is not None:
            return bool(values)
        if branch.kinds != ["object"] or depth <= 0:
            return bool(branch.kinds)
        return all(
            any(self._may_hold(option, depth - 1) for option in self.branches(branch.property_schemas(name), depth))
            for name in branch.required
        )

    def _violations(self, schema: dict[str, Any], branch: Branch) -> Iterator[Schema]:
        """Schemas whose values all fail `schema`, the most natural first."""
        yield from map(self._negation, self._conjuncts(schema))
        if "$ref" in schema and self._document.ignores_ref_siblings:
            return
        if "type" in schema:
            yield {Not.TYPE: schema["type"]}
        if "const" in schema or "enum" in schema:
            yield {Not.ENUM: [schema["const"]] if "const" in schema else schema["enum"]}
        if "pattern" in schema:
            yield {"type": "string", Not.PATTERN: schema["pattern"]}
        if "not" in schema:
            yield schema["not"]
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                yield {"allOf": [self._negation(option) for option in schema[keyword]]}
        if "if" in schema:
            yield {"allOf": [schema["if"], self._negation(schema.get("then", True))]}
            yield {"allOf": [self._negation(schema["if"]), self._negation(schema.get("else", True))]}
        for keyword, (kind, opposite, shift) in _OPPOSITE_BOUNDS.items():
            if not isinstance(schema.get(keyword, False), bool):
                yield {"type": kind, opposite: schema[keyword] + shift}
        if isinstance(schema.get("items"), dict) and "prefixItems" not in schema:
            yield {"type": "array", "minItems": 1, "items": self._negation(schema["items"])}
        for name in schema.get("required", []):
            yield {"type": "object", "properties": {name: False}}
        for pair in islice(combinations(schema.get("oneOf", []), 2), MAX_IMPLIED_BRANCHES):
            yield {"allOf": list(pair)}
        own = Branch((schema,))
        for name in branch.names if not branch.is_open else dict.fromkeys(branch.names + own.names):
            for sub in own.property_schemas(name):
                if sub is not True:
                    yield {"type": "object", "required": [name], "properties": {name: self._negation(sub)}}

    def _negation(self, schema: Schema) -> Schema:
        return not schema if isinstance(schema, bool) else self._negations.setdefault(id(schema), {"not": schema})


def _kinds_of(types: str | list[str]) -> set[str]:
    kinds = {types} if isinstance(types, str) else set(types)
    return kinds | {"integer"} if "number" in kinds else kinds

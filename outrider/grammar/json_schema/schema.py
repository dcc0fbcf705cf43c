"""A JSON Schema as its author wrote it: its dialect, its references, its faults, and what it accepts."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from jsonschema import Draft3Validator, Draft4Validator, Draft6Validator, Draft7Validator, Draft202012Validator
from jsonschema.exceptions import UnknownType, best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from outrider.errors import InvalidRequestError

Schema = bool | dict[Any, Any]
Path = tuple[str | int, ...]

_MAX_MESSAGE_LENGTH = 300
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependencies", "dependentSchemas")
_HOLDERS_OF_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_BOUNDS = {
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}


class Document:
    """Raises `InvalidRequestError` if the schema is malformed or plainly unsatisfiable.

    Subschemas are known by identity, so `root` must come from a JSON parser and stay unchanged.
    """

    def __init__(self, root: Any, root_pointer: str = "#") -> None:
        self.root: Schema = root
        self._root_pointer = root_pointer
        self._resolvers: dict[int, Any] = {}
        self._targets: dict[int, Schema] = {}
        try:
            dialect = self._find_dialect()
            self.ignores_ref_siblings = dialect in (Draft4Validator, Draft6Validator, Draft7Validator)
            # An empty registry has no way to retrieve, so no reference is ever fetched.
            self._validator = dialect(self.root, registry=Registry())
            self._follow_references(specification_with(dialect.ID_OF(dialect.META_SCHEMA)))
            self._refuse_contradictions()
        except (AttributeError, OverflowError, RecursionError, TypeError, UnknownType, ValueError) as error:
            if isinstance(error, InvalidRequestError):
                raise
            # What the metaschema lets pass: a broken URI, a huge repeat count, anything under an unknown keyword.
            raise self._refusal_at([], f"not a well-formed schema: {error}") from None

    def target_of(self, schema: dict[str, Any]) -> Schema:
        return self._targets[id(schema)]

    def accepts(self, schema: Schema, value: Any) -> bool:
        errors = self._validator.descend(value, schema, resolver=self._resolvers.get(id(schema)))
        return next(errors, None) is None

    def fault_in(self, value: Any) -> str | None:
        """Why the whole schema rejects `value`, if it does."""
        error = best_match(self._validator.iter_errors(value))
        if error is None:
            return None
        keyword, message = error.validator or "false", error.message[-_MAX_MESSAGE_LENGTH:]
        return f'"{keyword}" fails at #{_pointer(error.absolute_path)}: {message}'

    def refusal(self, schema: Schema, reason: str) -> InvalidRequestError:
        return self._refusal_at(self._paths.get(id(schema), ()), reason)

    def _refusal_at(self, path: Iterable[str | int], reason: str) -> InvalidRequestError:
        message = f"JSON schema at {self._root_pointer}{_pointer(path)}: {reason[-_MAX_MESSAGE_LENGTH:]}"
        return InvalidRequestError(message.encode(errors="backslashreplace").decode())  # a key may be a lone surrogate

    @cached_property
    def _paths(self) -> dict[int, Path]:
        return {id(value): path for path, value in walk_json(self.root) if isinstance(value, dict)}

    def _find_dialect(self) -> Any:
        dialects: list[Any] = [Draft202012Validator, Draft7Validator, Draft4Validator]
        if isinstance(self.root, dict) and isinstance(self.root.get("$schema"), str):
            declared = validator_for(self.root, default=None)  # type: ignore[arg-type]
            if declared is Draft3Validator:
                raise self._refusal_at(["$schema"], "drafts before 4 are not supported")
            dialects = [declared] if declared else dialects
        errors = []
        for dialect in dialects:
            metaschema = dialect(dialect.META_SCHEMA, format_checker=dialect.FORMAT_CHECKER)
            error = best_match(metaschema.iter_errors(self.root))
            if error is None:
                return dialect
            errors.append(error)
        raise self._refusal_at(errors[0].absolute_path, errors[0].message)

    def _follow_references(self, specification: Any) -> None:
        """Visits only what the root can reach, so a fault in an unused definition does no harm."""
        pending = [(self.root, Registry().resolver_with_root(specification.create_resource(self.root)))]
        while pending:
            schema, resolver = pending.pop()
            if not isinstance(schema, dict) or id(schema) in self._resolvers:
                continue
            self._resolvers[id(schema)] = resolver
            if schema.get("enum") == []:
                raise self.refusal(schema, '"enum" is empty')
            if "$ref" in schema:
                try:
                    resolved = resolver.lookup(schema["$ref"])
                except (Unresolvable, AttributeError, TypeError, ValueError):
                    resolved = None
                if resolved is None or not isinstance(resolved.contents, bool | dict):
                    raise self.refusal(schema, f'"$ref" {schema["$ref"]!r} names no schema within this one')
                self._targets[id(schema)] = resolved.contents
                pending.append((resolved.contents, resolved.resolver))
            pending += [(sub, resolver.in_subresource(specification.create_resource(sub))) for sub in _children(schema)]

    def _refuse_contradictions(self) -> None:
        """Looks at the subschemas that every reply must meet, one at a time. Runs no pattern, to stay quick."""
        if self.root is False:
            raise self.refusal(self.root, "no value is allowed")
        pending: list[Schema] = [self.root]
        seen = set()
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen or id(schema) not in self._resolvers:
                continue
            seen.add(id(schema))
            if "$ref" in schema:
                pending.append(self.target_of(schema))
                if self.ignores_ref_siblings:
                    continue
            try:
                reason = self._contradiction(schema)
                pending += schema.get("allOf", [])
                if schema.get("type") == "object":
                    pending += [schema.get("properties", {}).get(name, True) for name in schema.get("required", [])]
            except (TypeError, AttributeError):  # the metaschema does not see a target under an unknown keyword
                reason = "not a well-formed schema"
            if reason:
                raise self.refusal(schema, reason)

    def _contradiction(self, schema: dict[str, Any]) -> str | None:
        kind = schema.get("type")
        if not isinstance(kind, str):
            return None
        low, high = _BOUNDS.get(kind, ("", ""))
        if low in schema and high in schema and schema[low] > schema[high]:
            return f'"{low}" is above "{high}"'
        if "enum" in schema and not any(self.accepts({"type": kind}, value) for value in schema["enum"]):
            return f'no value in "enum" has the type {kind}'
        if kind == "object" and schema.get("additionalProperties") is False and "patternProperties" not in schema:
            for name in schema.get("required", []):
                if name not in schema.get("properties", {}):
                    return f'{name!r} is required, but "additionalProperties" forbids it'
        return None


def walk_json(value: Any) -> Iterator[tuple[Path, Any]]:
    pending: list[tuple[Path, Any]] = [((), value)]
    while pending:
        path, value = pending.pop()
        yield path, value
        if isinstance(value, dict | list):
            children = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [((*path, key), child) for key, child in children]


def _children(schema: dict[str, Any]) -> list[dict[str, Any]]:
    found: list[Any] = []
    for keyword, value in schema.items():
        if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            found += value.values()
        elif keyword in _HOLDERS_OF_SCHEMAS:
            found += value if isinstance(value, list) else [value]
    return [child for child in found if isinstance(child, dict)]


def _pointer(path: Iterable[str | int]) -> str:
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)

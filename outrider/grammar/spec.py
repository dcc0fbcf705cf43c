"""Turns a caller's constraint into a `GrammarSpec`, with the checks that are quick enough for a client."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from outrider.class_schemas import ClassSchema
from outrider.errors import InvalidRequestError
from outrider.protocol.grammar_spec import GrammarSpec, Kind
from outrider.structured_outputs import StructuredOutputsParams
from outrider.text.reasoning import Reasoning

if TYPE_CHECKING:  # imported on use, so that a machine without jsonschema serves all other requests
    from outrider.grammar.json_schema.schema import Document

MAX_SOURCE_LENGTH = 1 << 20
MAX_DEPTH = 64
# Checking against the metaschema takes about a millisecond a subschema, so longer sources wait for the worker.
MAX_LENGTH_CHECKED_IN_CLIENT = 1 << 15

_NUL = r"\\(?:0|x00|u0000|U00000000)"
_NUL_OR_OTHER_SYMBOL = re.compile(rf"(\0|{_NUL}|\[{_NUL}\])|\[(?:\\.|[^\]\\\[])*\]|\\.")


def make_spec(params: StructuredOutputsParams, reasoning: Reasoning, cache_salt: str | None = None) -> GrammarSpec:
    """Raises `InvalidRequestError` for faults that are quick to find. Compiling finds the others."""
    given: dict[Kind, object] = {
        "json": {"type": "object"} if params.json_object else params.json_schema,
        "regex": params.regex,
        "choice": params.choice,
        "grammar": params.grammar,
        "structural_tag": params.structural_tag,
    }
    kind, value = next((kind, value) for kind, value in given.items() if value is not None)
    try:
        source = value if isinstance(value, str) else json.dumps(_for_decoding(value), ensure_ascii=False)
        source.encode()  # lone surrogates cannot cross the wire
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{kind} cannot be encoded: {error}") from None
    if len(source) > MAX_SOURCE_LENGTH:
        raise InvalidRequestError(f"{kind} has {len(source)} characters, over the limit of {MAX_SOURCE_LENGTH}")
    if kind in ("json", "structural_tag"):
        source = _checked_json_source(kind, source, cache_salt)
    elif kind == "choice":
        _check_literals(kind, params.choice or [])
    else:
        _check_literals(kind, ("\0" for symbol in _NUL_OR_OTHER_SYMBOL.finditer(source) if symbol[1]))
    return GrammarSpec(kind, source, reasoning, not params.disable_any_whitespace, cache_salt)


def parse_structural_tag(source: str) -> dict[str, Any]:
    """The tag's outermost format. The older form, with `structures` and `triggers`, is converted."""
    match json.loads(source):
        case {"format": dict(outermost)}:
            return outermost
        case {"structures": list(structures), "triggers": triggers} if all(isinstance(s, dict) for s in structures):
            tags = [
                {
                    "type": "tag",
                    "begin": structure.get("begin"),
                    "content": {"type": "json_schema", "json_schema": structure.get("schema", True)},
                    "end": structure.get("end"),
                }
                for structure in structures
            ]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise InvalidRequestError('structural_tag needs either "format", or "structures" and "triggers"')


def json_parts(part: Any, pointer: str = "#/format") -> Iterator[tuple[dict[str, Any], "Document"]]:
    """Each `json_schema` format within a structural tag, with its schema."""
    from outrider.grammar.json_schema.schema import Document

    if isinstance(part, dict) and part.get("type") in ("json_schema", "qwen_xml_parameter"):
        if part["type"] != "json_schema" or part.get("style", "json") != "json" or part.get("excludes"):
            raise InvalidRequestError(f'structural_tag at {pointer}: a schema needs the style "json" and no excludes')
        yield part, Document(part.get("json_schema"), f"{pointer}/json_schema")
    elif isinstance(part, dict | list):
        for key, child in part.items() if isinstance(part, dict) else enumerate(part):
            yield from json_parts(child, f"{pointer}/{key}")


def _for_decoding(value: Any) -> Any:
    """Narrows the schemas of classes. With tools, one lies within a structural tag."""
    match value:
        case ClassSchema():
            return value.for_decoding()
        case {"format": dict(outermost)}:
            return {**value, "format": _for_decoding(outermost)}
        case {"type": "or", "elements": list(options)}:
            return {**value, "elements": list(map(_for_decoding, options))}
        case {"type": "json_schema", "json_schema": ClassSchema() as schema}:
            return {**value, "json_schema": schema.for_decoding()}
    return value


def _check_literals(kind: Kind, texts: Iterable[str]) -> None:
    """xgrammar cuts a literal at a NUL, and no UTF-8 spells a surrogate. A JSON string can escape both."""
    if found := re.search("[\0\ud800-\udfff]", "".join(texts)):
        raise InvalidRequestError(
            f"{kind} holds the character U+{ord(found[0]):04X}, which only a JSON schema may name"
        )


@lru_cache(maxsize=64)
def _checked_json_source(kind: Kind, source: str, _cache_salt: str | None) -> str:
    """Gives the cache's copy, so that many prompts with one schema hold it once."""
    from outrider.grammar.json_schema.schema import Document, walk_json

    try:
        value = json.loads(source, parse_constant=_refuse_constant)
        is_too_deep = any(len(path) > MAX_DEPTH for path, _ in walk_json(value))
    except RecursionError:
        is_too_deep = True
    except ValueError as error:
        raise InvalidRequestError(f"{kind} is not valid JSON: {error}") from None
    if is_too_deep:
        raise InvalidRequestError(f"{kind} is nested deeper than the limit of {MAX_DEPTH}")
    if kind == "structural_tag":
        outside_schemas = (part for path, part in walk_json(value) if {"json_schema", "schema"}.isdisjoint(path))
        _check_literals(kind, (part for part in outside_schemas if isinstance(part, str)))
    if len(source) <= MAX_LENGTH_CHECKED_IN_CLIENT:
        if kind == "json":
            Document(value)
        else:
            list(json_parts(parse_structural_tag(source)))
    return source


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")

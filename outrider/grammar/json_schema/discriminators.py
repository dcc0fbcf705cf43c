"""Sees in linear time that the options of a `oneOf` exclude each other, as those of a tagged union do."""

from typing import Any

from outrider.grammar.json_schema.schema import Document, Schema


def is_discriminated(document: Document, schema: dict[str, Any]) -> bool:
    """Whether the options list different values, for themselves or for one property that all of them require."""
    options = [_resolved(document, option) for option in schema["oneOf"]]
    if _list_different_values(options):
        return True
    return all(option.get("type", schema.get("type")) == "object" for option in options) and any(
        all(name in option.get("required", []) for option in options)
        and _list_different_values([_resolved(document, option.get("properties", {}).get(name)) for option in options])
        for name in options[0].get("required", [])
    )


def _resolved(document: Document, schema: Schema | None) -> dict[str, Any]:
    if isinstance(schema, dict) and "$ref" in schema:
        schema = document.target_of(schema)
    # Older drafts ignore the siblings of a further reference.
    return schema if isinstance(schema, dict) and "$ref" not in schema else {}


def _list_different_values(schemas: list[dict[str, Any]]) -> bool:
    lists = [[schema["const"]] if "const" in schema else schema.get("enum", []) for schema in schemas]
    values = [value for listed in lists for value in listed]
    return all(lists) and not any(isinstance(value, dict | list) for value in values) and len({*values}) == len(values)

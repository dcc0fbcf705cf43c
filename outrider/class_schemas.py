"""The JSON Schema of a pydantic class. pydantic's own allows replies that the class refuses, so decoding narrows it."""

import copy
import json
import re
from typing import Any, Self

import cloudpickle
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

_MAX_DIGITS = 20  # on each side of the point
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4_PATTERN = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HOST = rf"(([a-zA-Z0-9]+[.-])*[a-zA-Z][a-zA-Z0-9]*|{IPV4_PATTERN})"  # a last label that is a number means an address
_PORT = r"([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_PATH = r"[/?#]([\w.~!$&'()*+,;=:@/?#-]|%[0-9a-fA-F]{2})*"


class ClassSchema(dict[str, Any]):
    """Equals pydantic's schema and is serialized as that, but remembers the class."""

    model: type[BaseModel]
    _narrowed: JsonSchemaValue
    _original: JsonSchemaValue

    @classmethod
    def of(cls, model: type[BaseModel]) -> Self:
        schema = cls(model.model_json_schema())
        schema.model, schema._original = model, copy.deepcopy(dict(schema))
        try:
            schema._narrowed = model.model_json_schema(schema_generator=_NarrowSchemas)
        except TypeError:  # the class overrides that method, and takes no generator
            schema._narrowed = schema._original
        return schema

    def for_decoding(self) -> JsonSchemaValue:
        """A schema that the caller has edited is used unchanged."""
        return self._narrowed if self == self._original else dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = type(self)(copy.deepcopy(dict(self), memo))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle cannot take a class that is defined in a function or a notebook."""
        return vars(self) | {"model": cloudpickle.dumps(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=cloudpickle.loads(state["model"]))


class _NarrowSchemas(GenerateJsonSchema):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        """Only a number can be held to a range, and only a string to a count of digits."""
        if "anyOf" not in (default := super().decimal_schema(schema)):  # the class asks for its serialized form
            return default
        number = default["anyOf"][0]
        max_digits, places = schema.get("max_digits"), schema.get("decimal_places")
        bounds = {key: bound for key, bound in number.items() if key != "type"}
        has_few_digits = max_digits is not None or places is not None
        is_by_sign = bounds in ({}, {"minimum": 0}, {"exclusiveMinimum": 0})
        if bounds and not (is_by_sign and has_few_digits):
            return number
        string = {"type": "string", "pattern": f"^{'' if bounds else '-?'}({_decimal_pattern(max_digits, places)})$"}
        if "exclusiveMinimum" in bounds:
            return string | {"not": {"pattern": "^[0.]*$"}}
        return string if has_few_digits else {"anyOf": [number, string]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """A key that stands for a number or a boolean is that value's JSON, in quotes."""
        result = super().dict_schema(schema)
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        match self.resolve_ref_schema(keys):
            case {"type": "string"}:
                pass
            case {"enum": values}:
                result["propertyNames"] = {"enum": [v if isinstance(v, str) else json.dumps(v) for v in values]}
            case {"type": "boolean"}:
                result["propertyNames"] = {"enum": ["true", "false"]}
            case {"type": "integer" | "number" as kind} | {"anyOf": [{"type": "number" as kind}, _]}:
                sign = "" if max(keys.get("minimum", -1), keys.get("exclusiveMinimum", -1)) >= 0 else "-?"
                zero = "" if keys.get("minimum", 0) > 0 or keys.get("exclusiveMinimum", -1) >= 0 else "0|"
                digits = rf"{zero}[1-9]\d{{0,17}}" if kind == "integer" else _decimal_pattern(None, None)
                result["propertyNames"] = {"pattern": f"^{sign}({digits})$", "not": {"const": "-0"}}
        return result

    def url_schema(self, schema: core_schema.UrlSchema) -> JsonSchemaValue:
        result = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            authority = "" if "file" in schemes else f"{_HOST}(:{_PORT})?"
            result["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://{authority}({_PATH})?$"
        return result


def _decimal_pattern(max_digits: int | None, places: int | None) -> str:
    total = 2 * _MAX_DIGITS if max_digits is None else max_digits
    max_whole = min(total - (places or 0), _MAX_DIGITS) if max_digits is not None else _MAX_DIGITS
    max_places = min(total if places is None else places, _MAX_DIGITS)

    def fraction(num_whole: int) -> str:
        count = min(max_places, total - num_whole)
        return rf"(\.\d{{1,{count}}})?" if count > 0 else ""

    if max_whole <= 0:
        return rf"0\.\d{{1,{max(max_places, 1)}}}"
    if max_whole + max_places <= total:
        return rf"(0|[1-9]\d{{0,{max_whole - 1}}}){fraction(0)}"
    return "|".join([f"0{fraction(0)}", *(rf"[1-9]\d{{{n}}}{fraction(n + 1)}" for n in range(max_whole))])

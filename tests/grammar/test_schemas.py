"""Grammars made from schemas, against jsonschema: what they produce is valid, and natural values stay possible."""

import calendar
import itertools
import json
import re

import jsonschema
import pytest

from outrider.errors import InvalidRequestError
from tests.grammar.toy import matches, random_replies, spec_of

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
AB = {"type": "object", "properties": {"a": INTEGER, "b": STRING}}
LIST = {"type": "object", "properties": {"next": {"$ref": "#"}}}


def tagged(*tags):
    return {"type": "object", "properties": {"kind": {"enum": list(tags)}}, "required": ["kind"]}


# Each schema, with values that its grammar must allow.
CASES = {
    "anything": ({}, [1.5e-7, "é\n", [None, {"a": True}]]),
    "allOf": ({"allOf": [AB, {"properties": {"a": {"minimum": 5}}, "required": ["a"]}]}, [{"a": 5, "b": ""}]),
    "required but undeclared": (AB | {"required": ["c"]}, [{"a": 1, "c": [1]}]),
    "siblings of $ref": ({"$defs": {"n": INTEGER}, "$ref": "#/$defs/n", "minimum": 3, "maximum": 4}, [3, 4]),
    "anchor": ({"$defs": {"n": {"$anchor": "n", **INTEGER}}, "items": {"$ref": "#n"}}, [[1, 2]]),
    "recursion": (LIST, [{"next": {"next": {}}}]),
    "enum against type": ({"type": "string", "enum": ["é1", 1, None, 'q"']}, ["é1", 'q"']),
    "pattern with length": (STRING | {"pattern": "^[a-c]+x$", "minLength": 3, "maxLength": 4}, ["abx", "abcx"]),
    "pattern with long length": (STRING | {"pattern": "^[a-c]+$", "maxLength": 200}, ["a" * 200]),
    "format with length": (STRING | {"format": "date", "maxLength": 10}, ["2020-01-31"]),
    "format": (STRING | {"format": "date-time"}, ["2020-01-31T10:00:00Z"]),
    "escapes in a short string": (STRING | {"minLength": 2, "maxLength": 3}, ['\t"\\', "é😀"]),
    "escapes in a long string": (STRING | {"minLength": 1, "maxLength": 300}, ["a\nb", "x" * 300]),
    "long minimum": (STRING | {"minLength": 130}, ["x" * 130]),
    "high repeat bound": (STRING | {"pattern": "^.{1,5000}$"}, ['a"b']),
    "oneOf by required": (AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": ""}]),
    "oneOf by range": (INTEGER | {"oneOf": [{"maximum": 10}, {"minimum": -10}]}, [-11, 11]),
    "oneOf by type": ({"oneOf": [INTEGER, {"type": "number"}]}, [1.5]),
    "oneOf by pattern": (STRING | {"oneOf": [{"pattern": "^[ab]$"}, {"pattern": "^[bc]$"}]}, ["a", "c"]),
    "oneOf by closed keys": (
        {"oneOf": [AB, {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": False}]},
        [{"b": "x"}],
    ),
    "tagged union": ({"oneOf": [tagged("a", 1), tagged("b")]}, [{"kind": 1}, {"kind": "b"}]),
    "union whose tags overlap": ({"oneOf": [tagged("a", "b"), tagged("b", "c")]}, [{"kind": "a"}, {"kind": "c"}]),
    "optional tags": ({"oneOf": [tagged("a"), *(tagged(tag) | {"required": []} for tag in "bc")]}, [{"kind": "b"}]),
    "oneOf by equal numbers": ({"oneOf": [{"enum": [1, 2]}, {"enum": [1.0, 3]}]}, [2, 3]),
    "not oneOf": (INTEGER | {"not": {"oneOf": [{"minimum": 0}, {"maximum": 5}]}}, [0, 5]),
    "not if": (INTEGER | {"not": {"if": {"minimum": 0}, "then": {"maximum": 5}}}, [6]),
    "not": ({"type": ["boolean", "string"], "maxLength": 1, "not": {"enum": [True, ""]}}, [False, "a"]),
    "if": (
        AB | {"if": {"required": ["a"]}, "then": {"required": ["b"]}, "else": {"maxProperties": 0}},
        [{}, {"a": 1, "b": ""}],
    ),
    "dependencies": (AB | {"$schema": DRAFT_4, "dependencies": {"a": ["b"]}}, [{"b": ""}, {"a": 1, "b": ""}]),
    "draft 4 bounds": (INTEGER | {"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, [2, 3]),
    "draft 4 tuple": ({"$schema": DRAFT_4, "items": [INTEGER, STRING], "additionalItems": False}, [[1, ""]]),
    "decimals": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.25, 0.5]),
    "multiples": (INTEGER | {"multipleOf": 7, "minimum": 0}, [0, 7007]),
    "decimal multiples": ({"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 2}, [0.75, 2]),
    "item counts": ({"prefixItems": [STRING], "minItems": 2, "maxItems": 3}, [["", 1, None]]),
    "many items": ({"items": {"const": 1}, "minItems": 2, "maxItems": 1000}, [[1, 1], [1] * 1000]),
    "unique items": ({"items": {"enum": [1, 2, "a"]}, "uniqueItems": True}, [["a", 2, 1]]),
    "contains": ({"items": INTEGER, "contains": {"const": 3}}, [[3, 1]]),
    "property counts": (AB | {"minProperties": 1, "maxProperties": 1}, [{"a": 1}, {"b": ""}]),
    "extra keys": (
        AB | {"patternProperties": {"^[a-c]$": {"minimum": 0}}, "additionalProperties": {"type": "null"}},
        [{"a": 0, "c": 1, "ab": None}],
    ),
    "key names": ({"propertyNames": {"pattern": "^k", "maxLength": 2}, "additionalProperties": INTEGER}, [{"k1": 1}]),
    "impossible option": ({"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}, "b": STRING}}, [{"b": ""}]),
}


@pytest.mark.parametrize(("schema", "values"), CASES.values(), ids=CASES)
def test_replies_are_valid_and_natural_values_are_possible(compiler, schema, values):
    grammar = compiler.compile(spec_of(json=schema)).result()
    validator = jsonschema.validators.validator_for(schema)(schema)
    for reply in random_replies(grammar):
        validator.validate(json.loads(reply))
    for value in values:
        validator.validate(value)
        assert matches(grammar, json.dumps(value, ensure_ascii=False))


@pytest.mark.parametrize(
    "pattern", ["^(a*b)?$", "ab", "^a|b$", r'^[^a\d]"$', r"^(\w{1,2}($|\\))*$", "^(|a|b+)1$", r"^\S\s\W$", "^.{2}"]
)
def test_patterns_agree_with_re(compiler, pattern):
    grammar = compiler.compile(spec_of(json=STRING | {"pattern": pattern, "maxLength": 3})).result()
    for length in range(5):
        for text in map("".join, itertools.product('ab1"\\\t', repeat=length)):
            assert matches(grammar, json.dumps(text)) == (length <= 3 and bool(re.search(pattern, text))), text


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number"}, "1e999"),
        (STRING | {"maxLength": 5}, '"\t"'),
        (STRING, r'"\ud800"'),
        (STRING | {"format": "date-time"}, '"2020-01-31T10:00:60Z"'),
        (AB | {"additionalProperties": True}, '{"a": 1, "a": "again"}'),
        (AB, "{" + " " * 17 + "}"),
    ],
)
def test_traps_are_closed(compiler, schema, text):
    assert not matches(compiler.compile(spec_of(json=schema)).result(), text)


def test_many_open_objects_stay_small_and_still_repeat_no_key(compiler):
    def schema(is_open):
        def part(index):
            names = [f"{letter} long name of a property {index}" for letter in "abcde"]
            return {"properties": dict.fromkeys(names, INTEGER), "additionalProperties": is_open}

        return {"properties": {str(index): part(index) for index in range(120)}}

    closed, opened = (compiler.compile(spec_of(json=schema(is_open))).result() for is_open in (False, True))
    assert opened.num_bytes < 4 * closed.num_bytes
    for index in (0, 119):
        start = f'{{"{index}": {{"a long name of a property {index}": 1, '
        assert matches(opened, start + '"other": 2}}')
        assert not matches(opened, start + f'"a long name of a property {index}": 2}}}}')


def test_a_string_holds_no_bytes_of_a_surrogate(compiler):
    state = compiler.compile(spec_of(json=STRING)).result().start()
    assert state.is_legal(tuple('"\ud7ff'.encode()))
    assert not state.is_legal(tuple('"\ud800'.encode(errors="surrogatepass")))


def test_dates_agree_with_the_calendar(compiler):
    grammar = compiler.compile(spec_of(json=STRING | {"format": "date"})).result()
    for year, month, day in itertools.product((0, 4, 1900, 2000, 2023, 2024), range(14), (0, 1, 28, 29, 30, 31, 32)):
        exists = year > 0 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        assert matches(grammar, f'"{year:04}-{month:02}-{day:02}"') == exists, (year, month, day)


def test_the_parts_of_a_tag_keep_their_own_schemas_and_whitespace(compiler):
    parts = [({}, 0), (AB | {"required": ["b"]}, 1), ({}, 2)]
    elements = [{"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": most} for schema, most in parts]
    grammar = compiler.compile(spec_of(structural_tag={"format": {"type": "sequence", "elements": elements}})).result()
    assert matches(grammar, '[1]{"b": ""}[  1]')
    for text in ('[ 1]{"b": ""}[1]', '[1]{"b":  ""}[1]', '[1]{"a": 1}[1]', '[1]{"b": ""}[   1]'):
        assert not matches(grammar, text)


def test_whitespace(compiler):
    value = {"a": [1, {"b": None}], "c": {}}
    free = compiler.compile(spec_of(json_object=True)).result()
    fixed = compiler.compile(spec_of(json_object=True, disable_any_whitespace=True)).result()
    assert matches(free, json.dumps(value, indent=4))
    assert matches(free, "{" + " " * 16 + "}")
    assert matches(fixed, json.dumps(value))
    assert not matches(fixed, json.dumps(value, indent=1))
    assert not matches(fixed, json.dumps(value, separators=(",", ":")))


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"properties": {"a": {"allOf": [STRING, INTEGER]}}, "required": ["a"]}, "#/properties/a:"),
        (STRING | {"pattern": "^abc$", "maxLength": 2}, "#:"),
        (LIST | {"required": ["next"]}, "#/properties/next:"),
        ({"$ref": "#"}, "#:"),
        ({"items": {"pattern": "a.{20}$"}}, "#/items:"),
    ],
)
def test_deeper_faults_are_refused_by_compiling(compiler, schema, place):
    with pytest.raises(InvalidRequestError, match=place):
        compiler.compile(spec_of(json=schema)).result()

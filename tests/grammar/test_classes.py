"""Grammars made from pydantic classes, against pydantic's own validation."""

import copy
import enum
import ipaddress
import json
import pickle
from datetime import date, timedelta
from decimal import Decimal

import pytest
from pydantic import UUID4, BaseModel, HttpUrl, IPvAnyAddress, PositiveInt, RootModel, condecimal

from outrider import SamplingParams, StructuredOutputsParams
from outrider.grammar.spec import make_spec
from tests.chat.support import TOOLS, render
from tests.grammar.toy import matches, random_replies, spec_of


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Bill(BaseModel):
    total: Decimal


# Each type, with values that its grammar must allow.
CASES = {
    "decimal": (Decimal, [1.5, "-0.25"]),
    "money": (condecimal(max_digits=5, decimal_places=2), ["-999.99", "0"]),
    "price": (condecimal(gt=0, max_digits=3, decimal_places=2), ["0.01", "9.5"]),
    "digits": (condecimal(max_digits=3), ["123", "1.23", "0.123"]),
    "share": (condecimal(max_digits=2, decimal_places=2), ["0.05"]),
    "whole": (condecimal(decimal_places=0), ["12"]),
    "range": (condecimal(gt=1, le=10), [2.5]),
    "int keys": (dict[int, bool], [{"-1": True, "0": False}]),
    "positive keys": (dict[PositiveInt, None], [{"10": None}]),
    "float keys": (dict[float, None], [{"-1.5": None}]),
    "decimal keys": (dict[Decimal, None], [{"1.50": None}]),
    "bool keys": (dict[bool, None], [{"true": None}]),
    "enum keys": (dict[Level, None], [{"20": None}]),
    "date keys": (dict[date, None], [{"2024-02-29": None}]),
    "address keys": (dict[ipaddress.IPv4Address, None], [{"10.0.0.1": None}]),
    "ipv4": (ipaddress.IPv4Address, ["192.0.2.255"]),
    "ipv6": (ipaddress.IPv6Address, ["::", "::1", "2001:db8::8a2e:370:7334", "1:2:3:4:5:6:7:8", "::ffff:192.0.2.1"]),
    "any address": (IPvAnyAddress, ["192.0.2.1", "fe80::1"]),
    "interface": (ipaddress.IPv4Interface, ["192.0.2.1/24"]),
    "timedelta": (timedelta, ["P3DT12H30M5S", "PT90M", "P2W", "P999999Y999999M999999DT999999H999999M999999S"]),
    "url": (HttpUrl, ["https://a-b.example.com:8080/x/y?q=%20#z", "http://192.0.2.1"]),
    "uuid": (UUID4, ["123e4567-e89b-42d3-a456-426614174000"]),
}


@pytest.mark.parametrize(("annotation", "values"), CASES.values(), ids=CASES)
def test_replies_parse_and_natural_values_are_possible(compiler, annotation, values):
    model = RootModel[annotation]
    spec = spec_of(json=model)
    grammar = compiler.compile(spec).result()
    for reply in [*random_replies(grammar, 100), *map(json.dumps, values)]:
        assert matches(grammar, reply)
        model.model_validate_json(reply)
        compiler.check(spec, reply).result()


def test_the_class_survives_copies_and_leaves_the_serialized_form_alone():
    params = SamplingParams(structured_outputs={"json": Bill})
    by_schema = SamplingParams(structured_outputs={"json": Bill.model_json_schema()})
    assert params == by_schema and params.model_dump_json() == by_schema.model_dump_json()
    assert params.model_dump() == by_schema.model_dump()
    for other in (params.model_copy(), params.model_copy(deep=True), pickle.loads(pickle.dumps(params))):
        other.structured_outputs.disable_any_whitespace = False
        assert other.structured_outputs.answer_class is Bill
    params.structured_outputs.json_schema = {"type": "null"}
    assert params.structured_outputs.answer_class is None


def test_a_local_class_is_copied_and_pickled():
    class Local(Bill):
        pass

    constraint = StructuredOutputsParams(json=Local)
    assert copy.deepcopy(constraint).answer_class is Local
    restored = pickle.loads(pickle.dumps(constraint))
    assert restored.answer_class.__name__ == "Local" and make_spec(restored, "none") == make_spec(constraint, "none")


def test_an_edit_to_the_schema_counts():
    constraint = StructuredOutputsParams(json=Bill)
    constraint.json_schema["properties"]["total"] = {"const": 7}
    assert json.loads(make_spec(constraint, "none").source) == constraint.json_schema


def test_the_class_holds_beside_tools(compiler):
    constraint = render(
        "hermes", SamplingParams(structured_outputs={"json": Bill}), tools=TOOLS
    ).params.structured_outputs
    grammar = compiler.compile(make_spec(constraint, "none")).result()
    assert constraint.answer_class is Bill
    assert matches(grammar, '{"total": "1.5"}') and not matches(grammar, '{"total": "1.5.0"}')


def test_a_decimal_in_its_serialized_form_keeps_pydantics_schema():
    class Price(BaseModel, json_schema_mode_override="serialization"):
        value: Decimal

    assert json.loads(make_spec(StructuredOutputsParams(json=Price), "none").source) == Price.model_json_schema()

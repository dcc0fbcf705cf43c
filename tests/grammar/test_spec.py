import re
import subprocess
import sys

import msgspec
import pytest

from outrider.errors import InvalidRequestError
from outrider.protocol.grammar_spec import GrammarSpec
from tests.grammar.toy import spec_of


def required(schema):
    return {"type": "object", "properties": {"a/b": schema}, "required": ["a/b"]}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"items": {"enum": []}}}, '#/items: "enum" is empty'),
        ({"json": {"items": {"$ref": "#/missing"}}}, '#/items: "$ref"'),
        ({"json": {"items": {"$ref": "other.json"}}}, '#/items: "$ref"'),
        ({"json": required({"type": "text"})}, "#/properties/a~1b/type"),
        ({"json": required({"pattern": "("})}, "#/properties/a~1b/pattern"),
        ({"json": required({"type": "integer", "minimum": 2, "maximum": 1})}, '#/properties/a~1b: "minimum"'),
        ({"json": required({"type": "string", "enum": [1]})}, "#/properties/a~1b: no value"),
        ({"json": {"$schema": "//["}}, "not a well-formed schema"),
        ({"json": {"pattern": "a{99999999999}"}}, "not a well-formed schema"),
        ({"json": r'{"properties": {"\ud800": {"enum": []}}}'}, r"#/properties/\ud800"),
        ({"choice": ["a\0b"]}, "U+0000"),
        ({"regex": r"a\x00b"}, "U+0000"),
        ({"grammar": r'root ::= ["] "a\u0000b"'}, "U+0000"),
        ({"structural_tag": {"format": {"type": "const_string", "value": "a\0b"}}}, "U+0000"),
        ({"structural_tag": r'{"format": {"type": "const_string", "value": "\ud800"}}'}, "U+D800"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": '{"minimum": NaN}'}, "not valid JSON"),
        ({"json": '{"items":' * 70 + "{}" + "}" * 70}, "deeper"),
        ({"json": "[" * 100_000}, "deeper"),
        ({"regex": "a" * (2**20 + 1)}, "over the limit"),
        ({"structural_tag": {"type": "structural_tag"}}, '"format"'),
        (
            {"structural_tag": {"format": {"type": "json_schema", "json_schema": {"enum": []}}}},
            "#/format/json_schema",
        ),
    ],
)
def test_faults_are_named(constraint, message):
    with pytest.raises(InvalidRequestError, match=re.escape(message)):
        spec_of(**constraint)


def test_a_reference_to_a_file_is_not_read(tmp_path):
    target = tmp_path / "schema.json"
    target.write_text('{"type": "null"}')
    with pytest.raises(InvalidRequestError, match="names no schema"):
        spec_of(json={"$ref": target.as_uri()})


def test_a_spec_survives_the_wire():
    spec = spec_of("open", choice=["é", "b"])
    assert {spec: 1}[msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=GrammarSpec)]


def test_prompts_with_one_schema_share_its_text():
    assert spec_of(json={"enum": [1, 2]}).source is spec_of(json={"enum": [1, 2]}).source


def test_importing_is_light():
    code = "import sys, outrider.grammar.compiler; assert not {'torch', 'xgrammar'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

"""Random schemas, against jsonschema."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from outrider.errors import InvalidReplyError, InvalidRequestError
from tests.grammar.random_schemas import NAMES, SCALARS, random_junk, random_schema
from tests.grammar.toy import matches, spec_of

VALUES = [*SCALARS, [], {}, [1, 1], *([value] for value in SCALARS), *({n: v} for n in NAMES for v in (0, "a", None))]


@pytest.mark.parametrize("combinators", [("allOf", "anyOf"), ("oneOf", "not", "if")], ids=["positive", "negative"])
def test_no_invalid_value_passes_and_no_valid_scalar_is_lost(compiler, combinators):
    num_valid = 0
    for seed in range(120):
        schema = random_schema(random.Random(seed), 1, combinators)
        spec, validator = spec_of(json={"anyOf": [schema, {"const": "satisfiable"}]}), Draft202012Validator(schema)
        grammar = compiler.compile(spec).result()
        for value in VALUES:
            text = json.dumps(value, ensure_ascii=False)
            if validator.is_valid(value):
                num_valid += 1
                assert matches(grammar, text) or "type" not in schema or value not in SCALARS, (schema, value)
            elif matches(grammar, text):
                assert "not" in combinators, (schema, value)  # some negations are left to the check
                with pytest.raises(InvalidReplyError):
                    compiler.check(spec, text).result()
    assert num_valid > 500


def test_junk_is_taken_or_refused_with_its_place():
    num_refused = 0
    for seed in range(2500):
        try:
            spec_of(json=json.dumps(random_junk(random.Random(seed))))
        except InvalidRequestError as error:
            assert str(error).encode().startswith(b"JSON schema at #")
            num_refused += 1
    assert 500 < num_refused < 2000

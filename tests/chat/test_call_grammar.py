import json
import random

import jsonschema
import pytest
import xgrammar

from outrider.sampling_params import SamplingParams
from outrider.structured_outputs import StructuredOutputsParams
from tests.chat.support import SCHEMAS, TEMPLATES, TOOLS, read, render, written

OSLO = ("weather", {"city": "</tool_call>[TOOL_CALLS]}"})
DAYS = ("weather_in", {"days": [{"n": 1}]})
NAMED = {"type": "function", "function": {"name": "weather"}}

MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
PIECES = [*map(chr, range(32, 127)), "\n", *MARKERS, "STOP"]
STOP = len(PIECES) - 1
COMPILER = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(PIECES, stop_token_ids=[STOP]), max_threads=1)

every_family = pytest.mark.parametrize("family", TEMPLATES)


def matcher_of(rendered):
    return xgrammar.GrammarMatcher(COMPILER.compile_structural_tag(rendered.params.structured_outputs.structural_tag))


def accepts(rendered, reply):
    matcher = matcher_of(rendered)
    return matcher.accept_string(reply) and matcher.accept_token(STOP)


@every_family
@pytest.mark.parametrize("choice", [None, "required", NAMED], ids=["auto", "required", "named"])
def test_calls_are_held_to_the_choice_and_the_schema(family, choice):
    rendered = render(family, tools=TOOLS, tool_choice=choice)
    assert accepts(rendered, written(family, OSLO))
    assert accepts(rendered, written(family, DAYS)) == (choice != NAMED)
    assert accepts(rendered, written(family, OSLO, DAYS)) == (choice != NAMED and family != "llama")
    assert accepts(rendered, written(family, OSLO, OSLO)) == (choice != NAMED and family != "llama")
    for text in ("No rain.", "<b>No</b>", 'Use {"name": "Bob"}.'):
        assert accepts(rendered, text) == (choice is None)
    for call in [("weather", {"city": 1}), ("weather", {}), ("weather_in", {"days": [{}]}), ("snow", {})]:
        assert not accepts(rendered, written(family, call))
    assert not accepts(rendered, written(family, OSLO)[:-1])


@every_family
def test_text_may_come_before_a_single_call(family):
    rendered = render(family, tools=TOOLS, parallel_tool_calls=False)
    lead = "Let me see. " + ("<|python_tag|>" if family == "llama" else "")
    assert accepts(rendered, lead + written(family, OSLO))
    assert read(rendered, lead + written(family, OSLO)) == ("", "Let me see.", [("weather", json.dumps(OSLO[1]))])
    assert not accepts(rendered, lead + written(family, OSLO, DAYS))
    assert not accepts(rendered, lead + written(family, ("weather", {})))


@pytest.mark.parametrize("lead", [" ", "\n", "<|python_tag|>", "<<|python_tag|>"])
def test_nothing_lets_a_llama_call_escape_its_schema(lead):
    assert not accepts(render("llama", tools=TOOLS), lead + written("llama", ("weather", {})))


@pytest.mark.parametrize("family", ["hermes", "mistral_list", "mistral_args"])
def test_a_false_start_does_not_hide_the_marker(family):
    rendered, bad_call = render(family, tools=TOOLS), written(family, ("weather", {}))
    for length in range(1, 11):
        assert accepts(rendered, bad_call[:length] + written(family, OSLO))
        assert not accepts(rendered, bad_call[:length] + bad_call)


@every_family
def test_no_call_is_written_under_the_choice_none(family):
    rendered, lead = render(family, tools=TOOLS, tool_choice="none"), "<|python_tag|>" * (family == "llama")
    assert accepts(rendered, "No <b>rain</b> [1].")
    assert not accepts(rendered, lead + written(family, OSLO))


def test_a_tool_without_parameters_takes_an_empty_object():
    rendered = render("hermes", tools=[{"type": "function", "function": {"name": "now"}}])
    assert accepts(rendered, written("hermes", ("now", {})))
    assert not accepts(rendered, written("hermes", ("now", {"a": 1})))


@pytest.mark.parametrize("family", ["hermes", "llama"])
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"json": '{"type": "integer"}'}, "12"),
        ({"json_object": True}, '{"name": "Bob"}'),
        ({"regex": "a+"}, "aa"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'root ::= "b"'}, "b"),
        ({"structural_tag": {"type": "structural_tag", "format": {"type": "const_string", "value": "c"}}}, "c"),
    ],
)
def test_a_response_format_with_tools_allows_calls_or_that_answer(family, constraint, answer):
    rendered = render(family, SamplingParams(structured_outputs=StructuredOutputsParams(**constraint)), tools=TOOLS)
    assert accepts(rendered, written(family, OSLO))
    assert accepts(rendered, answer)
    assert read(rendered, answer) == ("", answer, [])
    assert not accepts(rendered, "Other text")


def random_reply(rendered, rng):
    """A walk through the grammar that favours markers and closing characters, so that it calls and ends."""
    matcher, mask, pieces = matcher_of(rendered), xgrammar.allocate_token_bitmask(1, len(PIECES)), []
    weights = [40 if len(piece) > 1 or piece in '"{}]' else 1 for piece in PIECES]
    while True:
        matcher.fill_next_token_bitmask(mask)
        words = mask[0].tolist()
        legal = [token for token in range(len(PIECES)) if words[token // 32] >> token % 32 & 1]
        (token,) = rng.choices(legal, [weights[token] for token in legal])
        if token == STOP:
            return pieces
        assert matcher.accept_token(token)
        pieces.append(PIECES[token])


@every_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_reader_parses_whatever_the_grammar_accepts(family, choice):
    rendered, rng = render(family, tools=TOOLS, tool_choice=choice), random.Random(0)
    replies = [read(rendered, random_reply(rendered, rng)) for _ in range(25)]
    assert any(calls for _, _, calls in replies)
    for _, text, calls in replies:
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        assert written(family, OSLO)[:11] not in text
        assert choice == "auto" or (calls and not text)

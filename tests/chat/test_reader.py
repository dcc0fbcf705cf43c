import json
import re
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.chat import ReplyReader
from outrider.outputs import Delta
from outrider.sampling_params import SamplingParams
from outrider.structured_outputs import StructuredOutputsParams
from tests.chat.support import SPECIAL_TOKENS, TOOLS, read, render, written

FAMILIES = ["hermes", "llama", "mistral_list", "mistral_args"]
JSON_ANSWER = SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True))
MARKERS = [*SPECIAL_TOKENS, "<think>", "</think>", "<tool_call>", "</tool_call>", *'{}[]"\\ \n']
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

marked_text = st.lists(st.sampled_from(MARKERS) | st.text(max_size=3)).map("".join)
arguments = st.dictionaries(
    marked_text,
    st.recursive(
        marked_text | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(st.just("k"), inner), max_leaves=3
    ),
    max_size=2,
)


@cache
def with_tools(family, thinks=False, constrained=False):
    return render(family, JSON_ANSWER if constrained else None, thinks=thinks, tools=TOOLS)


def cut(data, text):
    places = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


@pytest.mark.parametrize("family", FAMILIES)
@settings(seeded, max_examples=40)
@given(
    calls=st.lists(st.tuples(st.sampled_from(["weather", "weather_in"]), arguments), min_size=1, max_size=3),
    data=st.data(),
)
def test_calls_come_back_as_written(family, calls, data):
    reply = "<think>\nHm.\n</think>\n\n" + written(family, *calls)
    expected = [(name, json.dumps(value)) for name, value in calls]
    assert read(with_tools(family, thinks=True), cut(data, reply)) == ("Hm.", "", expected)


@pytest.mark.parametrize("family", FAMILIES)
@seeded
@given(thinks=st.booleans(), constrained=st.booleans(), data=st.data())
def test_any_text_reads_the_same_however_it_is_cut(family, thinks, constrained, data):
    calls = written(family, ("weather", {"city": 'a"'}), ("weather_in", {}))
    broken_calls = st.integers(0, len(calls)).map(lambda length: calls[:length])
    reply = "".join(data.draw(st.lists(marked_text | broken_calls | st.just(calls), max_size=5)))
    rendered = with_tools(family, thinks, constrained)
    assert read(rendered, cut(data, reply)) == read(rendered, [*reply, ""]) == read(rendered, [reply])


@seeded
@given(text=marked_text, data=st.data())
def test_text_without_a_call_is_kept_whole(text, data):
    assert read(with_tools("hermes"), cut(data, text)) == ("", text, [])


def read_whole(reply):
    """A reply that may reason and call, read with regular expressions and the JSON decoder."""
    reasoning, text, calls = "", reply, []
    if thought := re.fullmatch(r"[ \n]*<think>[ \n]*(.*?)(?:[ \n]*</think>[ \n]*(.*))?", reply, re.DOTALL):
        reasoning, text = thought[1], thought[2] or ""
    prefix = re.compile(r'[ \n]*<tool_call>\n?{"name": "(weather|weather_in)", "arguments": ')
    kept = ""
    while call := prefix.search(text):
        _, end = json.JSONDecoder().raw_decode(text, call.end())
        calls.append((call[1], text[call.end() : end]))
        kept, text = kept + text[: call.start()], re.sub(r"^}\n?</tool_call>[ \n]*", "", text[end:])
    return reasoning, kept + text, calls


@settings(seeded, max_examples=150)
@given(data=st.data())
def test_the_reader_agrees_with_a_parser_of_whole_replies(data):
    words = st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", "<t", "</", "é", *'{}"\\ \n'])
    values = st.dictionaries(words, st.lists(words, max_size=3).map("".join), max_size=2)
    calls = st.tuples(st.sampled_from(["weather", "weather_in"]), values).map(lambda call: written("hermes", call))
    thought = st.lists(words, max_size=4).map(lambda parts: f"<think>{''.join(parts)}</think>")
    start = data.draw(thought | st.lists(words, max_size=3).map("".join))
    reply = start + "".join(data.draw(st.lists(words | calls, max_size=6)))
    assert read(with_tools("hermes", thinks=True), cut(data, reply)) == read_whole(reply)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_cut_short_loses_nothing(family):
    value = {"city": "Oslo"}
    reply = written(family, ("weather", value))
    start = reply.index(json.dumps(value))
    for length in range(start + len(json.dumps(value)) + 1):
        expected = ("", reply[:length], []) if length < start else ("", "", [("weather", reply[start:length])])
        assert read(with_tools(family), reply[:length]) == expected


def test_text_and_arguments_stream_as_they_come():
    reader = ReplyReader(with_tools("hermes").syntax)
    assert reader.read(Delta(0, "a <to")).text == "a"
    assert reader.read(Delta(0, "p>")).text == " <top>"
    first = reader.read(Delta(0, '<tool_call>\n{"name": "weather", "arguments": {"ci', token_ids=[7]))
    assert (first.tool_calls[0].name, first.tool_calls[0].arguments, first.token_ids) == ("weather", '{"ci', [7])
    assert reader.read(Delta(0, "ty")).tool_calls[0].arguments == "ty"


@pytest.mark.parametrize(
    ("prefill", "reply", "reasoning", "text"),
    [
        ("<think>", "a\n</think>\n\nb</think>", "a", "b</think>"),
        ("<think>", "a </thi", "a </thi", ""),
        ("", "\n<think>\na<|end|></think>b", "a", "b"),
        ("", " b <think>a</think> ", "", " b <think>a</think> "),
    ],
)
def test_reasoning_is_split_out(prefill, reply, reasoning, text):
    rendered = render("hermes", thinks=True, chat_template_kwargs={"prefill": prefill})
    assert read(rendered, reply) == (reasoning, text, [])


def test_control_tokens_are_dropped_unless_the_caller_wants_them():
    assert read(with_tools("llama"), "a<|turn|>b<|end|>")[1] == "ab"
    assert read(render("llama", SamplingParams(skip_special_tokens=False), tools=TOOLS), "a<|end|>")[1] == "a<|end|>"


def test_markers_in_a_json_answer_are_text():
    answer = json.dumps({"a": '"<s>[TOOL_CALLS]weather[ARGS]{}'})
    assert read(with_tools("mistral_args", constrained=True), answer + "<|end|>") == ("", answer, [])


def test_a_plain_reply_passes_through():
    delta = Delta(0, " <think><tool_")
    assert ReplyReader(render("hermes").syntax).read(delta) is delta


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>", '<tool_call>{"name": "weather", "arguments": {"'])
@pytest.mark.parametrize("piece", [" ", "<", "\\"])
def test_the_reader_never_has_much_to_read_again(start, piece):
    reader = ReplyReader(with_tools("hermes", thinks=True).syntax)
    for text in [start, *piece * 1000]:
        reader.read(Delta(0, text))
    assert len(reader._buffer) < 100

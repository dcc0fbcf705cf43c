"""Grammars under speculation."""

import functools
import json
import logging
import re
import time
from unittest import mock

import jsonschema
import pydantic
import pytest
import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

from outrider import InvalidRequestError, SamplingParams, StructuredOutputsParams
from outrider.actors.proposer import Proposer
from outrider.drafters.base import DraftRequestState
from outrider.grammar.compiler import GrammarCompiler, Limits
from outrider.grammar.loader import GrammarLoader
from outrider.grammar.spec import make_spec
from outrider.protocol.messages import Preload
from outrider.sampling.processors import SamplingContext
from tests.support.cluster import wait_until
from tests.support.engine import cheap_drafts, follow, greedy, is_idle, local, random_prompt, reply, scripted
from tests.support.tiny import EOS, IM_START, hf_greedy, load_hf_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("shared_compiler")

PROMPT = random_prompt(10)
TOKENIZER = make_tokenizer()


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    is_allowed_to_ride: bool


TAG = {
    "type": "tag",
    "begin": "<a>",
    "content": {"type": "json_schema", "json_schema": {"enum": [1, "x"]}},
    "end": "</a>",
}
KINDS = {
    "json": ({"json": Person}, Person.model_validate_json),
    "json text": (
        {"json": json.dumps(Person.model_json_schema()), "disable_any_whitespace": True},
        Person.model_validate_json,
    ),
    "json_object": ({"json_object": True}, lambda text: isinstance(json.loads(text), dict)),
    "regex": ({"regex": r"[a-z]{3,20}@the\.(com|org)"}, re.compile(r"[a-z]{3,20}@the\.(com|org)").fullmatch),
    "choice": ({"choice": ["the other thing", "théâtre"]}, ["the other thing", "théâtre"].__contains__),
    "grammar": ({"grammar": 'root ::= [0-9] ("+" [0-9]){2,9} "="'}, re.compile(r"\d(\+\d){2,9}=").fullmatch),
    "structural_tag": (
        {"structural_tag": {"type": "structural_tag", "format": TAG}},
        re.compile(r'<a>(1|"x")</a>').fullmatch,
    ),
}
CLOSING = dict.fromkeys(TOKENIZER.convert_tokens_to_ids(['"', "}", "]"]), 3.0)  # a random model would never finish


def constrained(constraint, **fields):
    fields = {"max_tokens": 300, "logit_bias": CLOSING, "logprobs": 1} | fields
    return greedy(structured_outputs=StructuredOutputsParams(**constraint), **fields)


@pytest.fixture(scope="module")
def plain(tiny_model):
    with local(tiny_model()) as llm:
        yield llm


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_is_valid_and_equals_hf_with_xgrammars_processor(tiny_model, plain, shared_compiler, kind):
    constraint, is_valid = KINDS[kind]
    sample = reply(plain, PROMPT, constrained(constraint))
    assert sample.finish_reason == "stop" and is_valid(sample.text)
    compiler = shared_compiler(plain.input_processor.vocabulary, (EOS,))
    grammar = compiler.compile(make_spec(StructuredOutputsParams(**constraint), "none")).result()
    assert isinstance(grammar.compiled, xgrammar.CompiledGrammar)
    expected = hf_greedy(
        load_hf_model(tiny_model()),
        PROMPT["prompt_token_ids"],
        300,
        eos_token_id=EOS,
        logits_processor=[LogitsProcessor(grammar.compiled)],
        sequence_bias=[[[token], bias] for token, bias in CLOSING.items()],
    )
    assert sample.token_ids == expected


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("adaptive", [False, True])
def test_every_kind_has_the_same_bits_with_drafters_in_a_shared_batch(tiny_model, plain, with_model, adaptive):
    params = [constrained(constraint) for constraint, _ in KINDS.values()]
    params += [constrained(KINDS["json"][0], temperature=0.8, seed=1), greedy()]
    expected = [reply(plain, PROMPT, one) for one in params]
    speculation = {"model": tiny_model(noise=0.1) if with_model else None, "adaptive": adaptive}
    with cheap_drafts(), local(tiny_model(), speculative_config=speculation) as llm:
        for _ in range(2):  # by the second time, the proposer has loaded every grammar
            assert [
                output.outputs[0] for output in llm.generate([PROMPT] * len(params), params, use_tqdm=False)
            ] == expected
        assert llm.status()["speculation"]["by_source"]["grammar"]["accepted"] > 0


def test_drafters_offer_only_legal_tokens(tiny_model):
    params = constrained(
        {"regex": "q{120}"}
    )  # one legal token at each position, which this drafter would never propose
    with local(tiny_model(), speculative_config={"model": tiny_model(seed=9), "adaptive": False}) as llm:
        for _ in range(2):
            reply(llm, PROMPT, params)
        counts = llm.status()["speculation"]
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 80


def test_the_first_step_after_the_prompt_has_a_draft(tiny_model):
    load = GrammarLoader._deserialize
    slow = mock.patch.object(GrammarLoader, "_deserialize", lambda *arguments: time.sleep(0.1) or load(*arguments))
    with slow, local(tiny_model(), speculative_config={"adaptive": False}) as llm:
        reply(llm, PROMPT, constrained({"regex": "q{6}"}))
        assert llm.status()["totals"]["steps"] == 2


def test_a_drafter_that_always_proposes_illegal_tokens(tiny_model, plain, caplog):
    params = constrained(KINDS["json"][0])
    ignoring_the_grammar = mock.patch.object(DraftRequestState, "catch_up", return_value=True)
    with ignoring_the_grammar, scripted(tiny_model(), lambda _: [IM_START], size=4) as llm:
        (output,) = llm.generate(PROMPT, params, use_tqdm=False)
        num_steps = llm.status()["totals"]["steps"]
    assert output.outputs[0] == reply(plain, PROMPT, params)
    assert num_steps == len(output.outputs[0].token_ids) < output.metrics.num_draft_tokens
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_drafts_that_run_on_after_eos(tiny_model, plain):
    params = constrained({"json": {"enum": ["yes", "no"]}})
    expected = reply(plain, PROMPT, params)
    unchecked = mock.patch.object(DraftRequestState, "catch_up", return_value=True)
    endless = mock.patch("outrider.drafters.tree.nodes.Tree.can_extend", return_value=True)
    with unchecked, endless, scripted(tiny_model(), follow(expected.token_ids), size=8) as llm:
        (output,) = llm.generate(PROMPT, params, use_tqdm=False)
    assert (output.outputs[0], output.metrics.num_draft_tokens) == (expected, 8)
    assert expected.finish_reason == "stop" and expected.text in ('"yes"', '"no"')


def test_the_end_of_reasoning_at_every_position_in_a_block(tiny_model, plain):
    """The target is made to think for a set number of tokens, and is free after that."""
    scores, thought = SamplingContext.scores, []

    def thinking(context, logits):
        if context.output_position < len(thought):
            logits = logits.copy()
            logits[thought[context.output_position]] += 99
        return scores(context, logits)

    params, expected = constrained(KINDS["json"][0]), []
    with (
        mock.patch.object(SamplingContext, "scores", thinking),
        scripted(tiny_model(), follow(expected), size=4) as llm,
    ):
        for length in range(6):
            thought[:] = TOKENIZER.encode("}" * length + "</think>")
            sample = reply(plain, "Well?<think>", params)
            expected[:] = sample.token_ids
            (output,) = llm.generate("Well?<think>", params, use_tqdm=False)
            reasoning, _, answer = sample.text.partition("</think>")
            assert (output.outputs[0], reasoning, sample.finish_reason) == (sample, "}" * length, "stop")
            assert Person.model_validate_json(answer)
        assert llm.status()["speculation"]["accepted_by_position"][3] > 12


@pytest.mark.parametrize(
    ("options", "favourite"), [({"generation": {"eos_token_id": [0, 1]}}, 1), ({"vocab_size": 333}, 330)]
)
def test_a_favoured_second_eos_or_padding_id_never_cuts_into_the_json(tiny_model, options, favourite):
    with local(tiny_model(**options), speculative_config={"adaptive": False}) as llm:
        sample = reply(llm, PROMPT, constrained(KINDS["json"][0], logit_bias=CLOSING | {favourite: 100}))
    assert Person.model_validate_json(sample.text) and sample.finish_reason == "stop"
    assert favourite not in sample.token_ids[:-1] and sample.token_ids[-1] == (1 if favourite == 1 else EOS)


def test_the_grammar_outranks_min_tokens_and_ignore_eos(plain):
    sample = reply(plain, PROMPT, constrained({"choice": ["ab"]}, min_tokens=50, ignore_eos=True))
    assert (sample.text, sample.finish_reason) == ("ab", "stop")


def test_pattern_and_length_bounds_both_hold(plain):
    schema = {"type": "string", "pattern": "^[a-f]+$", "minLength": 3, "maxLength": 5}
    params = SamplingParams(n=20, seed=0, max_tokens=50, structured_outputs=StructuredOutputsParams(json=schema))
    for sample in plain.generate(PROMPT, params, use_tqdm=False)[0].outputs:
        assert sample.finish_reason == "stop"
        jsonschema.validate(json.loads(sample.text), schema)


def test_an_invalid_reply_ends_with_an_error_and_keeps_its_text(plain):
    schema = {"type": "string", "pattern": "^(?=b)", "maxLength": 0}
    sample = reply(plain, PROMPT, constrained({"json": schema}))
    assert (json.loads(sample.text), sample.finish_reason, sample.error.kind) == ("", "error", "invalid_reply")
    assert "pattern" in sample.error.message
    assert list(plain.stream(PROMPT, constrained({"json": schema})))[-1].error == sample.error


@pytest.mark.parametrize("skip_special_tokens", [False, True])
def test_the_text_never_holds_eos(plain, skip_special_tokens):
    params = constrained({"regex": "abc"}, include_stop_str_in_output=True, skip_special_tokens=skip_special_tokens)
    sample = reply(plain, PROMPT, params)
    assert (sample.text, sample.finish_reason, sample.token_ids[-1]) == ("abc", "stop", EOS)


def test_a_stop_token_cannot_pass_off_half_a_character(plain):
    lead, tail = (plain.input_processor.vocabulary.pieces.index(bytes([byte])) for byte in "é".encode())
    params = constrained({"regex": ".+"}, logit_bias={lead: 90, tail: 100}, stop_token_ids=[tail])
    sample = reply(plain, PROMPT, params)
    assert (sample.token_ids, sample.finish_reason, sample.error.kind) == ([lead, tail], "error", "invalid_reply")


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_a_reply_that_its_class_refuses_ends_with_an_error(plain, error):
    class Nobody(Person):
        @pydantic.field_validator("name")
        @classmethod
        def _refuse(cls, name):
            raise error("unknown name")

    params = constrained({"json": Nobody})
    sample, last = reply(plain, PROMPT, params), list(plain.stream(PROMPT, params))[-1]
    assert (
        (sample.finish_reason, sample.error.kind) == (last.finish_reason, last.error.kind) == ("error", "invalid_reply")
    )
    assert "unknown name" in sample.error.message and Person.model_validate_json(sample.text)


def test_a_stop_string_cannot_pass_off_half_an_answer(plain):
    sample = reply(plain, PROMPT, constrained(KINDS["json"][0], stop="ride"))
    assert (sample.finish_reason, sample.error.kind) == ("error", "invalid_reply")


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"properties": {"a": {"$ref": "#/nowhere"}}}}, "properties/a"),
        ({"json": {"type": "object", "properties": {"a": {"enum": []}}, "required": ["a"]}}, "properties/a"),
        ({"regex": "(a"}, "regex"),
    ],
)
def test_a_bad_constraint_is_refused(plain, constraint, message):
    with pytest.raises(InvalidRequestError, match=message):
        reply(plain, PROMPT, constrained(constraint))


def test_a_grammar_that_gets_ever_slower_is_failed_and_keeps_its_text(tiny_model):
    ambiguous = constrained({"grammar": "root ::= x\nx ::= x x | [a-z]"}, max_tokens=None, min_tokens=30000)
    with local(tiny_model(max_position_embeddings=32768), speculative_config={"adaptive": False}) as llm:
        slow, other = (
            output.outputs[0] for output in llm.generate([PROMPT] * 2, [ambiguous, greedy()], use_tqdm=False)
        )
    assert slow.text.isalpha() and "too ambiguous" in slow.error.message
    assert other.finish_reason == "length"


def test_a_compile_past_its_deadline_fails_alone(tiny_model, plain):
    large = {"type": "object", "properties": {f"key{index}": {"type": "string"} for index in range(3000)}}
    hasty = functools.partial(GrammarCompiler, limits=Limits(compile_seconds=0.05))
    with mock.patch("outrider.sched.grammar_jobs.GrammarCompiler", hasty), local(tiny_model()) as llm:
        failed, other = llm.generate([PROMPT] * 2, [constrained({"json": large}), greedy()], use_tqdm=False)
        assert is_idle(llm)
    assert failed.outputs[0].error.kind == "invalid_request" and "compiling" in failed.outputs[0].error.message
    assert other.outputs[0] == reply(plain, PROMPT, greedy())


def test_the_proposer_gets_a_grammar_while_its_prompt_is_prefilled(tiny_model):
    handle, kinds = Proposer.handle, []

    def noting(proposer, envelope):
        kinds.append(type(envelope.message))
        handle(proposer, envelope)

    with mock.patch.object(Proposer, "handle", noting), local(tiny_model(), speculative_config={}) as llm:
        reply(llm, PROMPT, constrained({"regex": "q"}, max_tokens=1))  # which asks for no draft
        wait_until(lambda: Preload in kinds)

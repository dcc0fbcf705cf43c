"""Stops, limits and penalties in the middle of an accepted block."""

import msgspec
import pytest
import torch

from outrider import Chat, SamplingParams
from outrider.protocol.messages import VerifyResult
from outrider.sched.request import Request
from tests.support.engine import follow, greedy, ids, local, random_prompt, reply, scripted
from tests.support.tiny import EOS, hf_greedy, hf_logits, load_hf_model, make_tokenizer

PROMPT = random_prompt(10)
LETTERS = dict.fromkeys(make_tokenizer().convert_tokens_to_ids(list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")), 30.0)


@pytest.fixture(scope="module")
def plain(tiny_model):
    with local(tiny_model()) as llm:
        yield llm


def assert_equals_plain(plain, drafting, params):
    expected = reply(plain, PROMPT, params)
    (output,) = drafting.generate(PROMPT, params, use_tqdm=False)
    deltas = list(drafting.stream(PROMPT, params))
    assert output.outputs[0] == expected
    assert "".join(delta.text for delta in deltas) == expected.text
    assert [token for delta in deltas for token in delta.token_ids] == expected.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [expected.finish_reason]
    assert sum(output.metrics.spec_token_acceptance_counts) == len(expected.token_ids)
    return output


@pytest.mark.parametrize("position", range(12))
def test_eos_at_every_position_in_a_block(tiny_model, plain, position):
    params = greedy(ignore_eos=False, min_tokens=position, logit_bias={EOS: 50}, logprobs=1)
    tokens = reply(plain, PROMPT, params).token_ids
    assert tokens[position:] == [EOS]
    with scripted(tiny_model(), follow(tokens), size=4) as llm:
        output = assert_equals_plain(plain, llm, params)
    assert (output.outputs[0].finish_reason, output.outputs[0].stop_reason) == ("stop", None)
    assert output.metrics.spec_token_acceptance_counts[0] == 1 + -(-position // 5)


@pytest.mark.parametrize("position", [1, 2, 9, 17])
def test_stop_strings_ids_and_limits_in_a_block_of_sixteen(tiny_model, plain, position):
    fields = {"logit_bias": LETTERS, "presence_penalty": 2, "frequency_penalty": 2, "logprobs": 2, "max_tokens": 20}
    whole = reply(plain, PROMPT, greedy(**fields))
    letter, token = whole.text[position], whole.token_ids[position]
    assert whole.text.index(letter) == position
    cases = [
        ({"stop": letter}, whole.text[:position], "stop", letter),
        ({"stop": letter, "include_stop_str_in_output": True}, whole.text[: position + 1], "stop", letter),
        (
            {"stop": whole.text[position - 1 : position + 1]},
            whole.text[: position - 1],
            "stop",
            whole.text[position - 1 :][:2],
        ),
        ({"stop_token_ids": [token]}, whole.text[:position], "stop", token),
        ({"max_tokens": position + 1, "stop": letter + "?"}, whole.text[: position + 1], "length", None),
    ]
    with scripted(tiny_model(), follow(whole.token_ids), size=16) as llm:
        for more, *expected in cases:
            sample = assert_equals_plain(plain, llm, greedy(**fields | more)).outputs[0]
            assert [sample.text, sample.finish_reason, sample.stop_reason] == expected
            assert (sample.token_ids, sample.logprobs) == (
                whole.token_ids[: position + 1],
                whole.logprobs[: position + 1],
            )
        assert llm.status()["speculation"]["accepted_tokens"] <= 2 * len(cases) * position


def test_a_chat_never_stops_in_its_reasoning_and_a_raw_prompt_does(tiny_model):
    params = greedy(logit_bias={next(iter(LETTERS)): 99}, stop="A", max_tokens=5)
    with local(tiny_model(), chat_template="{{ messages[0].content }}\n<think>") as llm:
        chat = reply(llm, Chat(messages=[{"role": "user", "content": "Well?"}]), params)
        raw = reply(llm, "Well?\n<think>", params)
    assert (chat.reasoning, chat.text, chat.finish_reason) == ("AAAAA", "", "length")
    assert (raw.text, raw.finish_reason) == ("", "stop")


def test_a_chat_resumed_at_any_token_stops_at_the_same_position(plain):
    tokens = make_tokenizer().encode("\n<think>a\n</think>\n\nb\nc")
    (spec,) = plain.input_processor.prepare(PROMPT, greedy(stop="\n")).specs

    def request_after(held):
        resumed = msgspec.structs.replace(spec, reasoning="optional", reply=held)
        request = Request(0, "client", resumed, plain.input_processor.vocabulary, (EOS,))
        request.resume()
        return request

    for count in range(len(tokens) - 1):
        before = request_after([]).commit(VerifyResult(0, tokens=tokens[:count]), 0).text
        request = request_after(tokens[:count])
        rest = request.commit(VerifyResult(0, tokens=tokens[count:]), 0).text
        assert (before + rest, request.stop_reason) == ("\n<think>a\n</think>\n\nb", "\n")


def test_a_stop_string_waits_for_min_tokens(plain):
    only_a = {next(iter(LETTERS)): 99}
    assert reply(plain, PROMPT, greedy(logit_bias=only_a, stop="A", min_tokens=3)).text == "AAA"


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 1.8}, {"frequency_penalty": 1.0}, {"presence_penalty": 2.0}]
)
def test_each_penalty_changes_the_reply_and_counts_drafted_tokens(tiny_model, plain, penalty):
    fields = {"logit_bias": dict.fromkeys(list(LETTERS)[:6], 8.0)}
    tokens = reply(plain, PROMPT, greedy(**fields, **penalty)).token_ids
    assert tokens != reply(plain, PROMPT, greedy(**fields)).token_ids
    with scripted(tiny_model(), follow(tokens), size=8) as llm:
        output = assert_equals_plain(plain, llm, greedy(**fields, **penalty))
    assert output.metrics.spec_token_acceptance_counts[0] == 6


def test_the_repetition_penalty_equals_hf(tiny_model, plain):
    expected = hf_greedy(load_hf_model(tiny_model()), PROMPT["prompt_token_ids"], 40, repetition_penalty=1.5)
    assert reply(plain, PROMPT, greedy(repetition_penalty=1.5)).token_ids == expected


@pytest.mark.parametrize("size", [0, 1, 4, 8])
def test_min_tokens_with_a_penalty_at_any_draft_length(tiny_model, plain, size):
    params = greedy(ignore_eos=False, min_tokens=12, frequency_penalty=0.8, logit_bias={EOS: 50})
    with scripted(tiny_model(), follow(reply(plain, PROMPT, params).token_ids), size) as llm:
        assert assert_equals_plain(plain, llm, params).outputs[0].token_ids[12:] == [EOS]


def test_max_tokens_is_cut_to_fit_the_context(tiny_model, plain):
    tokens = reply(plain, PROMPT, greedy()).token_ids
    with scripted(tiny_model(), follow(tokens), size=16, max_model_len=17) as llm:
        sample = reply(llm, PROMPT, greedy(max_tokens=10**30))
        assert len(reply(llm, ids(range(16)), greedy(max_tokens=None)).token_ids) == 1
    assert (sample.token_ids, sample.finish_reason) == (tokens[:7], "length")


@pytest.mark.parametrize("acceptance", ["match", "ratio"])
def test_accepted_corrected_and_bonus_tokens_have_the_targets_logprobs(tiny_model, acceptance):
    speculation = {
        "model": tiny_model(noise=0.1),
        "num_speculative_tokens": 2,
        "adaptive": False,
        "acceptance": acceptance,
    }
    params = SamplingParams(temperature=0.6, max_tokens=120, ignore_eos=True, logprobs=3, presence_penalty=1)
    with local(tiny_model(), speculative_config=speculation) as llm:
        (output,) = llm.generate(PROMPT, params, use_tqdm=False)
    steps, *_, full_steps = output.metrics.spec_token_acceptance_counts
    assert 0 < full_steps < steps - 1
    sample = output.outputs[0]
    expected = hf_logits(load_hf_model(tiny_model()), output.prompt_token_ids + sample.token_ids)[9:-1].log_softmax(-1)
    for token, entries, row in zip(sample.token_ids, sample.logprobs, expected, strict=True):
        assert next(iter(entries)) == token and len(entries) in (3, 4)
        assert {entry.rank for entry in entries.values()} >= {1, 2, 3}
        for candidate, entry in entries.items():
            assert entry.logprob == pytest.approx(float(row[candidate]), abs=1e-4)
            assert (row > entry.logprob + 1e-4).sum() < entry.rank <= (row > entry.logprob - 1e-4).sum()
    assert sample.cumulative_logprob == pytest.approx(float(expected[range(120), sample.token_ids].sum()), abs=1e-2)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_logprobs_modes(tiny_model, mode):
    with local(tiny_model(), logprobs_mode=mode) as llm:
        (entries,) = reply(llm, PROMPT, SamplingParams(temperature=0.5, top_k=2, max_tokens=1, logprobs=4)).logprobs
    best = hf_logits(load_hf_model(tiny_model()), PROMPT["prompt_token_ids"])[-1].topk(4).values
    expected = {
        "raw_logits": best,
        "processed_logits": best[:2] / 0.5,
        "processed_logprobs": (best[:2] / 0.5).log_softmax(0),
    }
    ours = torch.tensor(sorted((entry.logprob for entry in entries.values()), reverse=True))
    torch.testing.assert_close(ours, expected[mode], atol=1e-4, rtol=0)

"""The handle: bad input, cancellation, threads and event loops."""

import asyncio
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from outrider import Chat, InvalidRequestError, SamplingParams, ServiceError, StructuredOutputsParams
from outrider.models.runner import ModelRunner
from tests.support.cluster import wait_until
from tests.support.engine import greedy, ids, is_idle, local, random_prompt, replies, reply
from tests.support.tiny import make_tokenizer

PROMPT = random_prompt(10)
MESSAGES = [{"role": "user", "content": "héllo"}]
LONG = greedy(max_tokens=400)


@pytest.fixture(scope="module")
def llm(tiny_model):
    speculation = {"model": tiny_model(noise=0.1), "adaptive": False}
    with local(tiny_model(), speculative_config=speculation, max_num_seqs=3, max_num_batched_tokens=16) as llm:
        yield llm


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ("", {}, "the prompt is empty"),
        (ids([]), {}, "the prompt is empty"),
        (ids([3] * 512), {}, "has 512 tokens.*context length is 512"),
        ("x" * 10**7, {}, "has 10000000 characters"),
        (ids([3, 300]), {}, "token id 300, outside 0 to 299"),
        (ids([-1]), {}, "token id -1"),
        (ids([1.5]), {}, "list of integers"),
        ({"text": "hi"}, {}, "unknown key 'text'"),
        ([7], {}, "a prompt must be text"),
        ("\ud800", {}, "lone surrogate"),
        ("hi", {"logit_bias": {300: 1}}, "logit_bias has the token id 300"),
        ("hi", {"stop_token_ids": [999]}, "stop_token_ids has the token id 999"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_one_clear_error_and_others_go_on(llm, prompt, fields, message):
    other = llm.stream(PROMPT, greedy())
    tokens = next(other).token_ids
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate(prompt, greedy(**fields), use_tqdm=False)
    assert tokens + [token for delta in other for token in delta.token_ids] == reply(llm, PROMPT, greedy()).token_ids


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"top_p": 0},
        {"min_p": 2},
        {"top_k": -2},
        {"n": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"logprobs": 21},
        {"prompt_logprobs": -2},
        {"logit_bias": {1: float("nan")}},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"best_of": 2},
    ],
    ids=str,
)
def test_bad_parameters_are_named(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)


def test_values_that_the_scheduler_could_not_take_are_refused(llm):
    changed = greedy(stop_token_ids=[1])
    changed.stop_token_ids.append(2.0)
    large = greedy(n=128, structured_outputs=StructuredOutputsParams(choice=["x" * 900_000]))
    for params, priority, message in ((changed, 0, "wrong type"), (greedy(), True, "priority"), (large, 0, "n is 128")):
        with pytest.raises(InvalidRequestError, match=message):
            llm.generate(PROMPT, params, priority=priority)


def test_an_error_names_its_prompt_and_starts_no_work(llm):
    before = llm.status()["totals"]["steps"]
    with pytest.raises(InvalidRequestError, match="prompt 1: the prompt is empty"):
        llm.generate(["fine", ""])
    with pytest.raises(InvalidRequestError, match="1 entries for 2 prompts"):
        llm.generate(["a", "b"], [greedy()])
    assert llm.status()["totals"]["steps"] == before


def test_logits_that_are_not_finite_fail_their_own_request_alone(tiny_model):
    forward = ModelRunner.forward

    def spoil(runner, seqs):
        logits = forward(runner, seqs)
        if len(seqs) == 2 and seqs[0].first_slot > 14:
            logits[0] = np.nan
        return logits

    with local(tiny_model()) as llm:
        plain = reply(llm, PROMPT, greedy())
        with mock.patch.object(ModelRunner, "forward", spoil):
            spoiled, other = (sample for (sample,), _ in replies(llm, [PROMPT] * 2, greedy()))
    assert (spoiled.finish_reason, spoiled.token_ids, other) == ("error", plain.token_ids[:6], plain)
    assert "not finite" in spoiled.error.message


def test_a_request_that_breaks_a_forward_pass_fails_alone(llm):
    forward, poison = ModelRunner.forward, ids([299, 298, 297])

    def refuse(runner, seqs):
        if any(list(seq.tokens) == poison["prompt_token_ids"] for seq in seqs):
            raise MemoryError("too much")
        return forward(runner, seqs)

    with mock.patch.object(ModelRunner, "forward", refuse):
        other, failed = (sample for (sample,), _ in replies(llm, [PROMPT, poison], greedy()))
    assert other == reply(llm, PROMPT, greedy()) and "too much" in failed.error.message


def test_chat_applies_the_template(llm):
    (output,) = llm.chat(MESSAGES, greedy(), use_tqdm=False)
    expected = make_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert output.prompt_token_ids == expected
    assert output.outputs[0].text == make_tokenizer().decode(output.outputs[0].token_ids, skip_special_tokens=True)
    assert "".join(delta.text for delta in llm.stream(Chat(messages=MESSAGES), greedy())) == output.outputs[0].text
    assert [other.outputs for other in llm.chat([MESSAGES] * 2, greedy(), use_tqdm=False)] == [output.outputs] * 2


def test_metrics_and_the_progress_bar(llm, capsys):
    (output,) = llm.generate(PROMPT, greedy())
    metrics, counts = output.metrics, output.metrics.spec_token_acceptance_counts
    assert (len(counts), sum(counts), counts) == (6, 40, sorted(counts, reverse=True))
    assert metrics.time_to_first_token > 0 and metrics.tokens_per_second == pytest.approx(39 / metrics.decode_time)
    assert "1/1" in capsys.readouterr().err


def test_cancelling_at_every_stage_frees_everything(llm):
    constrained = greedy(structured_outputs=StructuredOutputsParams(regex="a{50}"))

    async def cancel(prompt, params, num_yields):
        task = asyncio.ensure_future(llm.agenerate([prompt] * 5, params))  # two of them have to queue
        for _ in range(num_yields):
            await asyncio.sleep(0.002)
        task.cancel()

    for num_yields in range(1, 12):
        for prompt, params in ((PROMPT, LONG), (random_prompt(300, num_yields), LONG), (PROMPT, constrained)):
            asyncio.run(cancel(prompt, params, num_yields))
    assert is_idle(llm)


def test_leaving_a_stream_cancels_it(tiny_model):
    with local(tiny_model(max_position_embeddings=32768)) as llm:
        for _ in llm.stream(PROMPT, greedy(max_tokens=None)):
            break
        assert is_idle(llm)
        assert llm.status()["totals"]["generation_tokens"] < 30000


def test_a_reader_that_never_reads_stalls_nobody(llm):
    stalled = llm.stream(PROMPT, LONG)
    tokens = next(stalled).token_ids
    expected = reply(llm, PROMPT, LONG).token_ids
    wait_until(lambda: is_idle(llm))
    assert tokens + [token for delta in stalled for token in delta.token_ids] == expected


def test_threads_and_event_loops_share_a_handle(llm):
    prompts = [random_prompt(5, seed) for seed in range(6)]
    expected = [reply(llm, prompt, greedy()) for prompt in prompts]

    async def streamed(prompt):
        return "".join([delta.text async for delta in llm.astream(prompt, greedy())])

    async def together():
        return await asyncio.gather(
            llm.agenerate(prompts, greedy()), llm.achat(MESSAGES, greedy()), streamed(prompts[0])
        )

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: reply(llm, prompt, greedy()), prompts)) == expected
    outputs, chat, text = asyncio.run(together())
    assert [output.outputs[0] for output in outputs] == expected
    assert (chat[0].outputs, text) == (llm.chat(MESSAGES, greedy(), use_tqdm=False)[0].outputs, expected[0].text)


def test_closing_ends_open_streams_and_later_calls(tiny_model):
    llm = local(tiny_model(max_position_embeddings=32768))
    stream = llm.stream(PROMPT, greedy(max_tokens=None))
    next(stream)
    llm.close()
    with pytest.raises(ServiceError, match="closed"):
        list(stream)
    with pytest.raises(ServiceError, match="closed"):
        llm.generate("hi")
    gc.collect()
    assert not any(type(value) is ModelRunner and value.model_info.max_model_len == 32768 for value in gc.get_objects())


def test_the_local_placement_never_imports_ray_or_xgrammar(tiny_model):
    script = f"""
import sys
sys.modules["ray"] = sys.modules["xgrammar"] = None
from outrider import LLM
print(LLM({tiny_model()!r}, placement="local").generate("hi")[0].finished)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("True\n", 0), result.stderr

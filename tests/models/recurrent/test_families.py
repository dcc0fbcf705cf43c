"""Every family through the whole engine."""

import pytest
import torch

from outrider import StructuredOutputsParams
from outrider.models.base import Runner
from tests.support.engine import local, random_tokens
from tests.support.replies import ask, bits, losing_the_scheduler
from tests.support.tiny import RECURRENT_FAMILIES, hf_greedy, hf_logits, load_hf_model

pytestmark = pytest.mark.usefixtures("shared_compiler")

PROMPTS = [random_tokens(length, seed=length) for length in (1, 5, 60)]
SAMPLED = {"temperature": 0.8, "seed": 3, "max_tokens": 70}


@pytest.fixture(scope="module", params=RECURRENT_FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def plain(tiny_model, family):
    with local(tiny_model(family), enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def busy(tiny_model, family):
    """A drafter of the same family that is often wrong, odd chunks, two threads and a cache of four blocks."""
    draft = {"model": tiny_model(family, noise=0.03), "adaptive": False, "num_speculative_tokens": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("outrider.models.runner.ModelRunner._size_cache", _four_blocks_for_the_target)
        llm = local(
            tiny_model(family), speculative_config=draft, max_num_batched_tokens=13, num_threads=2, max_model_len=128
        )
    with llm:
        yield llm


def _four_blocks_for_the_target(runner, spec, *sizes):
    Runner._size_cache(runner, spec, *sizes)
    runner.num_blocks = 64 if spec.quantization else 4


def test_greedy_tokens_and_logprobs_equal_hf(tiny_model, family, plain):
    hf_model, prompt = load_hf_model(tiny_model(family)), PROMPTS[-1]
    [reply] = ask(plain, [prompt])[0].outputs
    tokens = list(reply.token_ids)
    assert tokens == hf_greedy(hf_model, prompt, 12)
    expected = hf_logits(hf_model, prompt + tokens)[len(prompt) - 1 :].log_softmax(-1)
    for token, ours, theirs in zip(tokens, reply.logprobs, expected, strict=False):
        assert ours[token].logprob == pytest.approx(theirs[token].item(), abs=5e-4)
    # Beyond the reach of the convolutions, the context still matters.
    other = hf_logits(hf_model, random_tokens(48, seed=9) + prompt[48:])[-1].log_softmax(-1)
    assert not torch.allclose(other, expected[0], atol=0.02)


def test_drafts_batches_chunks_preemption_and_hits_change_no_bit(plain, busy):
    alone = [reply for prompt in PROMPTS for reply in bits(ask(plain, [prompt], **SAMPLED | {"max_tokens": 40}))]
    assert bits(ask(busy, PROMPTS, **SAMPLED | {"max_tokens": 40})) == alone
    again = ask(busy, PROMPTS[-1:], **SAMPLED | {"max_tokens": 40})
    assert bits(again) == alone[-1:] and again[0].num_cached_tokens == 32
    pair = [PROMPTS[0], PROMPTS[1]]
    assert bits(ask(busy, pair, **SAMPLED)) == bits(ask(plain, pair, **SAMPLED))
    status = busy.status()
    modelled = status["speculation"]["by_source"]["draft_model"]
    assert status["totals"]["preemptions"] and modelled["drafted"] / 5 < modelled["accepted"] < modelled["drafted"]
    assert status["cache"]["used_blocks"] == 0


def test_a_reply_that_is_replayed_after_a_failure_has_the_same_bits(plain, busy):
    params = SAMPLED | {"max_tokens": 30}
    with losing_the_scheduler(after_tokens=7) as losses:
        replayed = bits(ask(busy, PROMPTS[1:2], salt="replayed", **params))
    assert losses and replayed == bits(ask(plain, PROMPTS[1:2], **params))


def test_a_grammar_changes_no_bit_either(plain, busy):
    params = {"structured_outputs": StructuredOutputsParams(regex="[a-z]{6} then [0-9]{6}"), "ignore_eos": False}
    assert bits(ask(busy, PROMPTS[:2], **SAMPLED | params)) == bits(ask(plain, PROMPTS[:2], **SAMPLED | params))

"""Warm replies have the bits of cold ones."""

import random

import pytest

from outrider.drafters.base import Drafter, DraftToken
from outrider.models.runner import ModelRunner
from outrider.protocol.messages import Prices
from outrider.sched.planning import Planner
from tests.support.engine import local, random_tokens
from tests.support.replies import ask, bits
from tests.support.tiny import hf_greedy, load_hf_model

BLOCK = 32


@pytest.fixture(scope="module", params=["llama", "mamba", "granitemoehybrid"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def cold(tiny_model, family):
    with local(tiny_model(family), enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def warm(tiny_model, family):
    draft = {"model": tiny_model(family, noise=0.05), "adaptive": False}
    with local(tiny_model(family), speculative_config=draft, max_num_batched_tokens=23) as llm:
        yield llm


@pytest.fixture
def computed(monkeypatch):
    """The tokens that each model has computed, the target's under its pass size."""
    counts, forward = {}, ModelRunner.forward

    def counting(runner, seqs):
        counts[runner.max_num_tokens] = counts.get(runner.max_num_tokens, 0) + sum(len(seq.tokens) for seq in seqs)
        return forward(runner, seqs)

    monkeypatch.setattr(ModelRunner, "forward", counting)
    return counts


@pytest.mark.parametrize("shared", [2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1])
def test_branching_around_a_boundary(tiny_model, family, warm, cold, shared):
    for tail in range(3):
        prompt = random_tokens(shared, seed=shared) + random_tokens(40, seed=tail)
        [output] = ask(warm, [prompt])
        assert bits([output]) == bits(ask(cold, [prompt]))
    assert output.num_cached_tokens == shared // BLOCK * BLOCK
    assert list(output.outputs[0].token_ids) == hf_greedy(load_hf_model(tiny_model(family)), prompt, 12)


def test_questions_share_a_system_prompt(warm, cold):
    prompts = [random_tokens(300, seed=1) + random_tokens(30, seed) for seed in range(10)]
    before = warm.status()["totals"]
    outputs = ask(warm, prompts)
    assert bits(outputs) == bits(ask(cold, prompts))
    assert [output.num_cached_tokens for output in outputs] == [0] + [288] * 9
    status = warm.status()
    assert status["totals"]["prefix_cache_hits"] - before["prefix_cache_hits"] == 9 * 288
    assert status["totals"]["prefix_cache_queries"] - before["prefix_cache_queries"] == 3300
    assert status["cache"]["used_blocks"] == 0


def test_the_next_turn_reuses_the_answer(warm, cold):
    prompt = random_tokens(20, seed=2)
    prompt += [*ask(warm, [prompt], max_tokens=90)[0].outputs[0].token_ids, 5, 6, 7]
    [output] = ask(warm, [prompt])
    assert output.num_cached_tokens == 3 * BLOCK
    assert bits([output]) == bits(ask(cold, [prompt]))


def test_samples_prefill_their_prompt_once_in_target_and_drafter(warm, cold, computed):
    prompt, params = random_tokens(330, seed=3), {"n": 4, "temperature": 1, "seed": 1, "max_tokens": 4}
    outputs = ask(warm, [prompt], **params)
    assert len(computed) == 2 and all(330 < count < 500 for count in computed.values())
    assert bits(outputs) == bits(ask(cold, [prompt], **params))


def test_a_wholly_cached_prompt_still_gets_its_logits(warm):
    first, second = (ask(warm, [random_tokens(2 * BLOCK, seed=4)]) for _ in range(2))
    assert second[0].num_cached_tokens == BLOCK and bits(first) == bits(second)


def test_salts_keep_tenants_apart(warm):
    prompt = random_tokens(40, seed=5)
    assert [ask(warm, [prompt], salt)[0].num_cached_tokens for salt in ("a", "b", None, "a")] == [0, 0, 0, BLOCK]


def test_prompt_logprobs_are_computed_despite_the_cache(warm, cold):
    prompt = random_tokens(70, seed=6)
    ask(warm, [prompt])
    ours, theirs = (ask(llm, [prompt], prompt_logprobs=1)[0] for llm in (warm, cold))
    assert ours.prompt_logprobs == theirs.prompt_logprobs and len(ours.prompt_logprobs) == 70


def test_caching_can_be_turned_off(cold):
    assert [ask(cold, [random_tokens(70)])[0].num_cached_tokens for _ in range(2)] == [0, 0]


class Forking(Drafter):
    """Offers the right token and a wrong one in either order, so that accepted paths need moves."""

    name = "forking"

    def __init__(self, text):
        self._text, self._random = text, random.Random(0)

    def propose(self, nodes):
        [(request, path)] = nodes
        right = self._text[len(request.tokens) + len(path)]
        return [[DraftToken(token, 0.45) for token in self._random.sample([right, right ^ 1], 2)]]


def test_a_block_is_right_although_its_moves_were_pending_when_its_request_ended(tiny_model, monkeypatch):
    prompt = random_tokens(20)
    with local(tiny_model(), enable_prefix_caching=False) as llm:
        text = prompt + list(ask(llm, [prompt], max_tokens=40)[0].outputs[0].token_ids)
        expected = bits(ask(llm, [text[:40]]))
    pending, release = [], Planner.release
    monkeypatch.setattr(Planner, "release", lambda *args: (pending.extend(args[0]._moves), release(*args)))
    monkeypatch.setattr("outrider.actors.proposer.create_drafters", lambda *_: [Forking(text)])
    monkeypatch.setattr(
        "outrider.sched.draft_budget.DraftBudget.prices", lambda *_: Prices([0.0] * 14, 0.0, is_free=True)
    )
    with local(tiny_model(), speculative_config={"num_speculative_tokens": 14}) as llm:
        for salt in "abcd":
            ask(llm, [prompt], salt, max_tokens=BLOCK + 1 - len(prompt))
            num_pending = len(pending)
            [output] = ask(llm, [text[:40]], salt)
            del pending[num_pending:]
            assert output.num_cached_tokens == BLOCK and bits([output]) == expected
    assert pending

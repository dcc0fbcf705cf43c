"""Alternating half batches and drafting ahead change no reply."""

import contextlib

import pytest

from outrider import SamplingParams
from tests.support.engine import cheap_drafts, greedy, is_idle, local, random_prompt, replies
from tests.support.faults import mixed_load


@pytest.mark.parametrize(("family", "adaptive"), [("llama", True), ("llama", False), ("bamba", False)])
def test_overlap_keeps_the_bits(tiny_model, family, adaptive):
    prompts, params = mixed_load(length=60)
    with local(tiny_model(family)) as plain:
        expected = replies(plain, prompts, params)
    draft = {"model": tiny_model(family, noise=0.03), "adaptive": adaptive, "num_speculative_tokens": 2}
    budget = cheap_drafts() if adaptive else contextlib.nullcontext()
    with budget, local(tiny_model(family), speculative_config=draft, overlap=True) as llm:
        assert replies(llm, prompts, params) == expected
        assert [replies(llm, *request)[0] for request in zip(prompts, params, strict=True)] == expected
        assert llm.status()["speculation"]["ahead"]["hit_rate"] > 0
        assert is_idle(llm) and len(llm.status()["actors"]) == 4


def test_drafts_made_ahead_are_as_good_as_fresh_ones(tiny_model):
    def run(overlap):
        draft = {"method": "draft_model", "model": tiny_model(), "adaptive": False, "num_speculative_tokens": 1}
        with local(tiny_model(), speculative_config=draft, overlap=overlap) as llm:
            replies(llm, random_prompt(9), greedy(max_tokens=100, temperature=0.3, seed=1))
            return llm.status()["speculation"]

    fresh, ahead = run(overlap=False), run(overlap=True)
    assert fresh["ahead"]["steps"] == 0 and ahead["ahead"]["hit_rate"] > 0.5
    assert ahead["accepted_tokens"] >= 0.9 * fresh["accepted_tokens"] > 30


def test_the_ratio_rule_is_never_drafted_ahead_for(tiny_model):
    draft = {"model": tiny_model(noise=0.03), "adaptive": False, "acceptance": "ratio"}
    with local(tiny_model(), speculative_config=draft, overlap=True) as llm:
        replies(llm, random_prompt(9), SamplingParams(max_tokens=30, ignore_eos=True))
        counts = llm.status()["speculation"]
    assert counts["drafts"] > 0 and counts["ahead"]["steps"] == 0

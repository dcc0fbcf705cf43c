"""Draft models that do not quite fit their target."""

import shutil
from unittest import mock

import pytest

from outrider import ConfigError
from tests.support.engine import greedy, ids, local, random_prompt, reply, scripted
from tests.support.tiny import make_tokenizer

PROMPT = random_prompt(10)


def chains(model):
    return {"method": "draft_model", "model": model, "adaptive": False}


def test_a_drafter_with_a_short_context_stops_drafting(tiny_model):
    prompts, params = [random_prompt(40), random_prompt(100)], greedy(max_tokens=80)
    with local(tiny_model(), max_model_len=256) as llm:
        plain = [reply(llm, prompt, params) for prompt in prompts]
    with local(
        tiny_model(), max_model_len=256, speculative_config=chains(tiny_model(max_position_embeddings=64))
    ) as llm:
        across, beyond = llm.generate(prompts, params, use_tqdm=False)
    assert [across.outputs[0], beyond.outputs[0]] == plain
    assert across.metrics.spec_token_acceptance_counts[1] > 0 == beyond.metrics.num_draft_tokens


@pytest.mark.parametrize(("target_size", "draft_size"), [(300, 333), (333, 300)])
def test_vocabularies_padded_either_way_pair_up(tiny_model, target_size, draft_size):
    target, prompt = tiny_model(vocab_size=target_size), ids([4, target_size - 1, 9])
    params = greedy(logit_bias={target_size - 1: 3.0})
    with local(target) as llm:
        plain = reply(llm, prompt, params)
    with local(target, speculative_config=chains(tiny_model(vocab_size=draft_size))) as llm:
        (output,) = llm.generate(prompt, params, use_tqdm=False)
    assert output.outputs[0] == plain and target_size - 1 in plain.token_ids
    assert output.metrics.num_draft_tokens > 100


def test_another_mapping_of_the_same_size_is_refused(tiny_model, tmp_path):
    other = shutil.copytree(tiny_model(), tmp_path / "other")
    make_tokenizer(["zebra crossing zigzag puzzle buzzing wizard lazy hazy maze of dazzling bronze"]).save_pretrained(
        other
    )
    with pytest.raises(ConfigError, match=r"another vocabulary.*token \d+"):
        local(tiny_model(), speculative_config=chains(other))


def test_the_target_as_its_own_drafter_is_nearly_always_right(tiny_model):
    """It fails if the drafter's KV cache, chunked prefill or noise is off, which the reply alone cannot show."""
    params = [greedy(max_tokens=120), greedy(max_tokens=120, temperature=0.9, seed=3, frequency_penalty=1)]
    with local(tiny_model(), speculative_config=chains(tiny_model())) as llm:
        for output in llm.generate([random_prompt(300), PROMPT], params, use_tqdm=False):
            assert output.metrics.spec_token_acceptance_counts[0] < 32


def test_a_long_prompt_is_prefilled_over_several_steps(tiny_model):
    short_prefills = mock.patch("outrider.drafters.draft_model.MAX_PREFILL_PER_STEP", 70)
    with short_prefills, local(tiny_model(), speculative_config=chains(tiny_model())) as llm:
        sizes = [len(delta.token_ids) for delta in llm.stream(random_prompt(300), greedy())]
    assert sizes[:5] == [1] * 5 and len(sizes) < 16


def test_the_middle_of_a_very_long_prompt_is_skipped(tiny_model):
    """This model sees only the last few tokens, so as its own drafter it loses nothing by that."""
    model, prompt = tiny_model("mistral", max_position_embeddings=2048), random_prompt(1500)
    drafter = tiny_model("mistral", max_position_embeddings=1100)
    with (
        mock.patch("outrider.drafters.draft_model._PREFILL_PASSES", 0),
        local(model, speculative_config=chains(drafter)) as llm,
    ):
        (output,) = llm.generate(prompt, greedy(), use_tqdm=False)
    assert output.metrics.spec_token_acceptance_counts[0] < 14


def test_a_drafter_that_raises_costs_only_speed(tiny_model):
    with local(tiny_model()) as llm:
        plain = reply(llm, PROMPT, greedy())
    with scripted(tiny_model(), mock.Mock(side_effect=RuntimeError), size=4) as llm:
        assert reply(llm, PROMPT, greedy()) == plain

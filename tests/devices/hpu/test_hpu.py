"""Gaudi's path on the CPU. The stand-in raises at any 64-bit operation, and at any that depends on data."""

import numpy as np
import pytest
import torch
import transformers

from outrider import SamplingParams
from outrider.errors import ConfigError
from outrider.executor.loader import load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec
from tests.models.test_load_check import ALTERNATING, EASILY_MISTAKEN, SMALL
from tests.support.engine import cheap_drafts, greedy, local, random_prompt
from tests.support.tiny import hf_logits, load_hf_model
from tests.support.vendors import FEW_BUCKETS

TEXT = random_prompt(40)["prompt_token_ids"]


def runner_of(folder, options=FEW_BUCKETS, **fields):
    fields = {"device": "hpu", "max_model_len": 64, "max_num_batched_tokens": 64} | fields
    return load_runner(ModelSpec(Checkpoint.resolve(folder), device_options=options, **fields))


def tokens_of(llm, prompts, params):
    return [output.outputs[0].token_ids for output in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize(
    ("mode", "unit", "buckets"),
    [
        ("1", "HPU graphs", {"batch_buckets": [3], "row_buckets": [1, 4, 8], "context_buckets": [32]}),
        ("0", "compiled graphs", {"batch_buckets": [3], "row_buckets": [4], "context_buckets": [32]}),
    ],
    ids=["lazy", "eager"],
)
def test_nothing_is_built_after_warm_up_and_replies_are_the_cpus(tiny_model, card, monkeypatch, mode, unit, buckets):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", mode)
    prompts = [random_prompt(length, length % 2) for length in (1, 9, 23, 50, 37)]  # some share a prefix
    params = [
        greedy(max_tokens=12, prompt_logprobs=1),
        greedy(max_tokens=9, repetition_penalty=1.4, frequency_penalty=0.5),
        SamplingParams(seed=3, top_p=0.9, max_tokens=12),
        greedy(),  # to the end of the context
        SamplingParams(seed=4, top_k=3, max_tokens=7),
    ]
    with local(tiny_model(), max_model_len=64) as llm:
        expected = tokens_of(llm, prompts, params)
    role = {"device_options": buckets | {"block_size": 16}}
    drafting = {"speculative_config": {"model": tiny_model(noise=0.02), "num_speculative_tokens": 5}}
    small = {"max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 4}
    with cheap_drafts(), local(tiny_model(), device="hpu", scorer=role, proposer=role, **drafting, **small) as llm:
        warm = card.built.copy()
        assert tokens_of(llm, prompts, params) == expected
        assert llm.status()["speculation"]["accepted_tokens"] > 10
    assert card.built == warm and warm.keys() == {unit, "recipes"}


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma2", "gemma3_text", "phi3", "opt", "gpt2"])
def test_a_chunked_batch_has_the_hf_logits_and_reaches_the_host_in_one_copy(tiny_model, card, family):
    runner, hf_model = (
        runner_of(tiny_model(family), FEW_BUCKETS | {"batch_buckets": [2]}),
        load_hf_model(tiny_model(family)),
    )
    before = card.copies_to_host.total()
    logits = runner.forward(
        [SequenceInput(TEXT[:5], 0, [1], [4]), SequenceInput(TEXT[5:], 0, [3, 0, 2], range(20, 35))]
    )
    assert card.copies_to_host.total() == before + 1
    expected = torch.cat([hf_logits(hf_model, TEXT[:5])[4:], hf_logits(hf_model, TEXT[5:])[20:]])
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_tree_wider_than_a_shape_is_scored_within_its_window_and_compacted(tiny_model):
    runner, hf_model = runner_of(tiny_model("mistral")), load_hf_model(tiny_model("mistral"))
    trunk, blocks = TEXT[:6], [0, 1, 2, 3, 4]
    # Two chains in turn, so that slots and positions differ, and with more moves than one call makes.
    draft_tokens, parents = [*TEXT[6:], *TEXT[:22]], [5, 5, *range(6, 60)]
    logits = runner.forward([SequenceInput(trunk + draft_tokens, 0, blocks, range(7, 62, 2), parents)])
    np.testing.assert_allclose(logits, hf_logits(hf_model, trunk + draft_tokens[1::2])[6:], atol=1e-4)
    by_way_of_a_spare_slot = [
        (7 + 2 * index, 70) if first else (70, 6 + index) for index in range(28) for first in (1, 0)
    ]
    runner.move([(0, 70), *by_way_of_a_spare_slot])
    logits = runner.forward([SequenceInput([9], 34, blocks, [0])])
    np.testing.assert_allclose(logits, hf_logits(hf_model, [*trunk, *draft_tokens[1::2], 9])[-1:], atol=1e-4)


def test_a_16_bit_checkpoint_runs_in_its_own_precision_unless_float32_is_named(tiny_model):
    folder = tiny_model(dtype="bfloat16")
    expected = hf_logits(load_hf_model(folder), TEXT).numpy()
    for dtype, name, least, most in (("auto", "bfloat16", 1e-3, 0.3), ("float32", "float32", 0, 1e-4)):
        runner = runner_of(folder, dtype=dtype)
        assert runner.capabilities.numeric_class == f"hpu/STAND-IN/lazy/{name}"
        assert least <= np.abs(runner.forward([SequenceInput(TEXT, 0, [0, 1, 2], range(40))]) - expected).max() < most


def test_rotary_angles_that_hf_chooses_by_the_positions_are_fixed(tiny_model):
    folder = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    logits = runner_of(folder).forward([SequenceInput(TEXT, 0, [0, 1, 2], range(40))])
    np.testing.assert_allclose(logits, hf_logits(load_hf_model(folder), TEXT), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("mixtral", {}, r"\(mixtral\) on hpu: .* a mixture of experts"),
        ("lfm2", {}, "recurrent"),
        ("llama", {"tp_size": 2}, "tensor_parallel_size is 2, and this process sees 1 Gaudi"),
        ("llama", {"options": {"buckets": [1]}}, "device_options for hpu: buckets"),
        ("llama", {"options": {"row_buckets": [0]}}, "row_buckets"),
        ("llama", {"kv_cache_memory_bytes": 10**9}, "too little memory"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny_model, family, fields, reason):
    with pytest.raises(ConfigError, match=reason):
        runner_of(tiny_model(family), **fields)


needs_new_transformers = pytest.mark.skipif(
    transformers.__version__.startswith("5.5."), reason="the AI100's pin lacks this family, or its attention interface"
)


@pytest.mark.parametrize(
    "family", ["smollm3", pytest.param("moshi", marks=needs_new_transformers), "cohere2", "gemma3"]
)
def test_windows_scales_and_caps_are_those_of_hf(tiny_model, family):
    folder = tiny_model(family, **EASILY_MISTAKEN[family])
    logits = runner_of(folder).forward([SequenceInput(TEXT, 0, range(5), range(40))])
    np.testing.assert_allclose(logits, hf_logits(load_hf_model(folder), TEXT), atol=1e-4)


@needs_new_transformers
def test_sinks_are_refused(tiny_model):
    with pytest.raises(ConfigError, match="attention uses sinks"):
        runner_of(tiny_model("granite_swa", **SMALL | ALTERNATING))


def test_a_process_without_a_card_says_so(tiny_model, monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "")
    with pytest.raises(ConfigError, match="needs a Gaudi card"):
        runner_of(tiny_model())


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (lambda values: values.argmax(0, keepdim=True) * 3, "int64"),
        (lambda values: values.double(), "float64"),
        (lambda values: values[values > 0], "depends on data"),
        (lambda values: values.sum().item(), "depends on data"),
        (lambda values: values + torch.ones(3), "mixes"),
    ],
)
def test_the_stand_in_rejects_what_the_card_is_bad_at(card, misuse, reason):
    with pytest.raises(RuntimeError, match=reason):
        misuse(torch.ones(3).to("hpu"))

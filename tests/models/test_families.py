"""Each family against the HF model."""

import pytest
import torch
from transformers import AutoTokenizer

from outrider.executor.loader import load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec
from tests.support.engine import cheap_drafts, greedy, ids, local, random_prompt, replies
from tests.support.tiny import FAMILIES, hf_greedy, hf_logits, load_hf_model

PROMPTS = [random_prompt(length, seed=length) for length in (1, 5, 60)]


def logits_of(folder, tokens, **options):
    runner = load_runner(ModelSpec(Checkpoint.resolve(folder), num_threads=2, **options))
    return torch.tensor(runner.forward([SequenceInput(tokens, 0, range(8), range(len(tokens)))]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_greedy_tokens_equal_hf(tiny_model, family, dtype):
    folder = tiny_model(family, dtype=dtype)
    hf_model = load_hf_model(folder)
    with local(folder, dtype="float32") as llm:
        outputs = llm.generate(PROMPTS, greedy(max_tokens=24, prompt_logprobs=0), use_tqdm=False)
    for output in outputs:
        assert output.outputs[0].token_ids == hf_greedy(hf_model, output.prompt_token_ids, 24)
    tokens = outputs[-1].prompt_token_ids
    expected = hf_logits(hf_model, tokens).log_softmax(-1)[range(59), tokens[1:]]
    ours = [row[token].logprob for token, row in zip(tokens[1:], outputs[-1].prompt_logprobs[1:], strict=True)]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=1e-4, rtol=0)
    other_context = hf_logits(hf_model, [*tokens[:-4], 2, *tokens[-3:]])[-1]
    assert (other_context - hf_logits(hf_model, tokens)[-1]).abs().max() > 0.02, "the model ignores its context"


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_logits_are_no_further_off_than_hf_bfloat16(tiny_model, family):
    folder, tokens = tiny_model(family, dtype="bfloat16"), PROMPTS[-1]["prompt_token_ids"]
    exact = hf_logits(load_hf_model(folder), tokens)
    hf_error = (hf_logits(load_hf_model(folder, torch.bfloat16), tokens) - exact).norm(dim=1).median()
    assert (logits_of(folder, tokens) - exact).norm(dim=1).median() <= hf_error


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_has_the_same_bits_with_trees_chunks_and_threads(tiny_model, family):
    folder, params = tiny_model(family, dtype="bfloat16"), greedy(logprobs=2, prompt_logprobs=1)
    with local(folder) as llm:
        plain = [replies(llm, prompt, params)[0] for prompt in PROMPTS]
    speculation = {"model": tiny_model(family, dtype="bfloat16", noise=0.1), "num_speculative_tokens": 7}
    with cheap_drafts(), local(folder, speculative_config=speculation, max_num_batched_tokens=23, num_threads=3) as llm:
        assert replies(llm, PROMPTS, params) == plain
        counts = llm.status()["speculation"]
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]


def test_a_family_without_a_fused_pass_of_its_own_takes_the_general_route(tiny_model):
    folder = tiny_model("olmo2", **FAMILIES["llama"])
    tokens = PROMPTS[-1]["prompt_token_ids"]
    torch.testing.assert_close(logits_of(folder, tokens), hf_logits(load_hf_model(folder), tokens), atol=1e-4, rtol=0)


def test_longrope_keeps_the_short_angles_by_default(tiny_model):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0]}
    folder = tiny_model("phi3", rope_parameters=rope | {"rope_theta": 1e4}, original_max_position_embeddings=128)
    tokens = PROMPTS[-1]["prompt_token_ids"]
    torch.testing.assert_close(logits_of(folder, tokens), hf_logits(load_hf_model(folder), tokens), atol=1e-4, rtol=0)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("saved", "options", "meant"),
    [
        ({}, {"hf_overrides": {"rope_theta": 50.0}}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        (
            {},
            {"hf_overrides": {"rope_scaling": YARN}, "max_model_len": 2048},
            {"rope_parameters": YARN | {"rope_theta": 1e4}},
        ),
        ({"sliding_window": 9}, {}, {}),  # Llama has no window, whatever its file says
    ],
)
def test_the_config_means_what_it_does_to_hf(tiny_model, saved, options, meant):
    tokens = PROMPTS[-1]["prompt_token_ids"]
    expected = hf_logits(load_hf_model(tiny_model(**meant)), tokens)
    torch.testing.assert_close(logits_of(tiny_model(**saved), tokens, **options), expected, atol=1e-4, rtol=0)


def test_float32_keeps_weights_that_are_wider_than_the_config_says(tiny_model):
    tokens = PROMPTS[-1]["prompt_token_ids"]
    ours = logits_of(tiny_model(), tokens, dtype="float32", hf_overrides={"dtype": "bfloat16"})
    torch.testing.assert_close(ours, hf_logits(load_hf_model(tiny_model()), tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_equal_hf(name):
    text, tokenizer = (
        "Three things that a lighthouse keeper needs: a lamp, a log and",
        AutoTokenizer.from_pretrained(name),
    )
    tokens, hf_model = tokenizer.encode(text), load_hf_model(name)
    expected = hf_greedy(hf_model, tokens, 32)
    with local(name, dtype="float32", speculative_config={"model": name, "adaptive": False}, num_threads=2) as llm:
        from_text, from_ids = llm.generate([text, ids(tokens)], greedy(max_tokens=32), use_tqdm=False)
    assert from_text.outputs[0].token_ids == from_ids.outputs[0].token_ids == expected
    assert from_text.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert from_text.metrics.spec_token_acceptance_counts[0] < 16  # its own int8 copy is a good drafter


def test_real_bfloat16_logits_are_no_further_off_than_hf_bfloat16():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = AutoTokenizer.from_pretrained(name).encode("The tide turned at four, and the boats came in one by one.")
    exact = hf_logits(load_hf_model(name), tokens)
    hf_error = (hf_logits(load_hf_model(name, torch.bfloat16), tokens) - exact).norm()
    assert (logits_of(name, tokens) - exact).norm() <= hf_error

"""The promise: a reply depends on the model, the prompt, the parameters and the seed alone."""

import pytest

from outrider import SamplingParams, StructuredOutputsParams
from tests.support.engine import cheap_drafts, greedy, ids, is_idle, local, random_prompt, replies

pytestmark = pytest.mark.usefixtures("shared_compiler")

SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}}, "required": ["name"]}
_COMMON = {"max_tokens": 60, "ignore_eos": True, "logprobs": 3, "prompt_logprobs": 2}
PARAMS = [
    greedy(**_COMMON),
    greedy(**_COMMON, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=-0.6, logit_bias={9: 2.0}),
    SamplingParams(**_COMMON, temperature=0.7, seed=1, n=2),
    SamplingParams(**_COMMON, temperature=1.1, seed=2, top_k=12, top_p=0.9, min_p=0.05, frequency_penalty=0.3),
    SamplingParams(temperature=0.5, seed=3, max_tokens=60, min_tokens=9, stop=["e", "th"], logit_bias={0: 2.5}),
    SamplingParams(**_COMMON, temperature=0.5, seed=4, structured_outputs=StructuredOutputsParams(json=SCHEMA)),
]
PROMPTS = [ids([5, 6, 7, 8] * 9), *(random_prompt(length, seed=length) for length in (1, 7, 33, 70, 12))]


@pytest.fixture(scope="module", params=[{}, {"quantization": "int8"}], ids=["16-bit", "int8"])
def target(request, tiny_model):
    options = {"model": tiny_model(dtype="bfloat16"), "max_model_len": 160} | request.param
    with local(**options) as llm:
        return options, [replies(llm, prompt, params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


@pytest.fixture(scope="module")
def drafters(tiny_model):
    close = tiny_model(dtype="bfloat16", noise=0.05)
    return {
        "ngram": {"method": "ngram", "prompt_lookup_max": 3},
        "suffix": {"method": "suffix"},
        "draft_model": {"method": "draft_model", "model": close},
        "mixed": {"model": close},
        "another family": {"model": tiny_model("gpt2")},
    }


@pytest.mark.parametrize(
    ("name", "adaptive", "size"),
    [
        ("ngram", False, 16),
        ("ngram", True, 1),
        ("suffix", False, 4),
        ("suffix", True, 16),
        ("draft_model", False, 1),
        ("draft_model", True, 4),
        ("mixed", False, 16),
        ("mixed", True, 16),
        ("another family", False, 4),
        ("another family", True, 4),
    ],
)
def test_any_drafter_and_draft_length(target, drafters, name, adaptive, size):
    options, plain = target
    speculation = drafters[name] | {"num_speculative_tokens": size, "adaptive": adaptive}
    with cheap_drafts(), local(**options, speculative_config=speculation) as llm:
        assert replies(llm, PROMPTS, PARAMS) == plain
        assert replies(llm, PROMPTS[3], PARAMS[3]) == plain[3:4]
        counts = llm.status()["speculation"]
    assert counts["accepted_tokens"] > 0 and counts["draft_tokens"] <= size * counts["drafts"]


@pytest.mark.parametrize("max_num_tokens", [2, 7, 31])
def test_chunked_and_preempted(target, drafters, max_num_tokens):
    options, plain = target
    with local(**options) as llm:
        block_bytes = 2 * 2 * 2 * 32 * 32 * (2 if llm.status()["numeric_class"].endswith("bfloat16") else 4)
    tight = {"kv_cache_memory_bytes": 6 * block_bytes, "max_num_batched_tokens": max_num_tokens}
    with cheap_drafts(), local(**options, **tight, speculative_config=drafters["mixed"]) as llm:
        assert replies(llm, PROMPTS, PARAMS) == plain
        # Short prompts all start, and then outgrow the cache.
        assert replies(llm, PROMPTS[2:3] * 3, PARAMS[2:3] * 3) == plain[2:3] * 3
        assert llm.status()["totals"]["preemptions"] > 0
        assert is_idle(llm)


def test_among_unseeded_requests_while_the_budget_adapts(target, drafters):
    options, plain = target
    crowd = [random_prompt(9, seed) for seed in range(20)]
    with local(**options, speculative_config=drafters["mixed"] | {"acceptance": "ratio"}) as llm:
        unseeded = [SamplingParams(max_tokens=3 * index + 1) for index in range(20)]
        assert replies(llm, crowd + PROMPTS, unseeded + PARAMS)[20:] == plain


@pytest.mark.parametrize("placement", ["split", "fused"])
def test_on_ray(tiny_model, drafters, placement):
    folder = tiny_model(dtype="bfloat16")
    with local(folder) as llm:
        plain = replies(llm, PROMPTS, PARAMS)
    with local(folder, placement=placement, speculative_config=drafters["mixed"] | {"adaptive": False}) as llm:
        assert replies(llm, PROMPTS, PARAMS) == plain
        status = llm.status()
    assert status["speculation"]["accepted_tokens"] > 0
    assert sorted(actor["role"] for actor in status["actors"]) == ["proposer", "sampler", "scheduler", "scorer"]
    assert len({actor["pid"] for actor in status["actors"]}) == (4 if placement == "split" else 1)

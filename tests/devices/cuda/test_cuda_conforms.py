"""Whole requests through `LLM`. The interpreter is slow, so the other checks are left to `outrider check`."""

import re

import pytest

from outrider import StructuredOutputsParams
from tests.support.conformance import conformance
from tests.support.engine import cheap_drafts, greedy, ids, local, replies

subject, test_conformance = conformance("cuda", ["greedy", "trees"])

PATTERN = "[a-c]-[0-9]{4}"
SHORT = {"max_tokens": 4, "logprobs": 1}
PARAMS = [
    greedy(temperature=0.9, seed=1, top_k=12, top_p=0.9, **SHORT),
    greedy(logit_bias={5: 9.0, 6: 9.0}, repetition_penalty=1.5, frequency_penalty=2.0, **SHORT),
    greedy(structured_outputs=StructuredOutputsParams(regex=PATTERN), **SHORT),
]


def test_seeds_penalties_and_grammars_give_the_cpus_tokens_and_the_same_bits_with_a_drafter(tiny_model):
    small = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 29}
    folder, prompts = tiny_model(**small), [ids([5, 9]), ids([6]), ids([40])]
    with local(folder, device="cpu") as host, local(folder, device="cuda", max_model_len=32) as llm:
        expected, plain = replies(host, prompts, PARAMS), replies(llm, prompts, PARAMS)
    for ((ours,), _), ((hosts,), _) in zip(plain, expected, strict=True):
        assert ours.token_ids == hosts.token_ids
        assert ours.cumulative_logprob == pytest.approx(hosts.cumulative_logprob, abs=1e-4)
    assert re.fullmatch(PATTERN, ours.text.ljust(6, "0"))
    drafting = {"speculative_config": {"model": tiny_model(noise=0.05, **small), "num_speculative_tokens": 2}}
    with pytest.MonkeyPatch.context() as patch, cheap_drafts():
        patch.setattr("outrider.models.runner.ModelRunner.measure_passes", lambda _: {1: 1.0})
        with local(folder, device="cuda", max_model_len=32, **drafting) as llm:
            assert replies(llm, prompts, PARAMS) == plain
            assert llm.status()["speculation"]["accepted_tokens"]

"""Two families in one Ray cluster, on declared resources and the stand-ins."""

import os
import signal

from outrider import LLM
from tests.support.cluster import Cluster
from tests.support.engine import greedy, local, random_prompt, reply
from tests.support.vendors import FEW_BUCKETS


def test_a_gaudi_drafts_for_an_ai100_whose_only_device_outlives_a_killed_scorer(tiny_model, monkeypatch):
    monkeypatch.setenv("QAIC_VISIBLE_DEVICES", "3")
    prompt, params = random_prompt(20), greedy(max_tokens=24)
    with local(tiny_model()) as llm:
        expected = reply(llm, prompt, params).token_ids
    roles = {
        "scorer": {"resources": {"QAIC": 1}},
        "proposer": {"resources": {"HPU": 1}, "device_options": FEW_BUCKETS},
        "speculative_config": {"method": "draft_model", "model": tiny_model(noise=0.02), "adaptive": False},
    }
    with (
        Cluster(resources={"QAIC": 1, "HPU": 1}) as cluster,
        cluster.joinable(),
        LLM(tiny_model(), address=cluster.address, max_model_len=64, **roles) as llm,
    ):
        assert reply(llm, prompt, params).token_ids == expected
        status = llm.status()
        actors = {actor["role"]: actor for actor in status["actors"]}
        assert (actors["proposer"]["device"], actors["scorer"]["device"]) == ("hpu", "qaic")
        assert status["numeric_class"].startswith("qaic/") and status["speculation"]["accepted_tokens"] > 8
        os.kill(actors["scorer"]["pid"], signal.SIGKILL)
        assert reply(llm, prompt, params).token_ids == expected

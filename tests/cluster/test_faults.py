"""Real faults under load on three Ray nodes. The model is a hybrid, so replays rebuild both kinds of cache."""

import contextlib
import os
import sys
import time

import pytest
import ray

from outrider import LLM, ConfigError, ServiceError
from tests.support.cluster import wait_until
from tests.support.engine import local, replies
from tests.support.faults import (
    ADDRESSES,
    SPREAD_OUT,
    ThreeNodes,
    actors,
    await_replacement,
    inflict_at_random,
    mixed_load,
    replies_despite,
    sabotage,
    strike,
    under_load,
    whole,
)

LOAD = mixed_load(length=80)
UNCONSTRAINED = [part[:-1] for part in LOAD]  # which spares a new service's actors the import of xgrammar
NUM_FAULTS = int(os.environ.get("OUTRIDER_CHAOS_FAULTS", "5"))

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("bamba")


@pytest.fixture(scope="module")
def calm(model):
    with local(model, enable_prefix_caching=False) as llm:
        expected = replies(llm, *LOAD)
    assert not any(sample.error for samples, _ in expected for sample in samples)
    return expected


@pytest.fixture(scope="module")
def cluster():
    with ThreeNodes() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def llm(cluster, model, tiny_model):
    speculation = {"model": tiny_model("bamba", noise=0.03), "num_speculative_tokens": 3, "adaptive": False}
    with LLM(model, address=cluster.address, speculative_config=speculation, **SPREAD_OUT) as llm:
        yield llm


def test_each_role_runs_where_it_was_pinned(llm):
    nodes = {node["NodeID"]: node for node in ray.nodes()}
    node_of = {address: nodes[actor["node"]] for address, actor in whole(llm).items()}
    assert node_of["scheduler"]["Labels"]["work"] == "control"
    assert node_of["proposer/0"]["Labels"]["work"] == "draft"
    assert "sample" in node_of["sampler"]["Resources"]
    assert "score" in node_of["scorer/0"]["Resources"] and "score" in node_of["scorer/1"]["Resources"]
    assert node_of["scorer/0"] is not node_of["scorer/1"]


@pytest.mark.parametrize(
    ("scorer", "reason"),
    [
        ({"resources": {"GPU": 1}}, "needs 1 GPU, and no node has more than 0"),
        ({"labels": {"zone": "moon"}}, "no node has the labels"),
        ({"resources": {"score": 1}}, "no node has 1 score free"),
    ],
)
def test_what_cannot_be_placed_says_what_is_missing(llm, model, scorer, reason):
    with pytest.raises(ConfigError, match=reason):
        LLM(model, placement="fused", scorer=scorer, placement_timeout=0.5)


@pytest.mark.parametrize(
    ("fault", "address"),
    [
        ("kill", "scheduler"),
        ("kill", "sampler"),
        ("kill_with_scheduler", "sampler"),
        ("kill", "proposer/0"),
        ("kill", "scorer/0"),
        ("freeze", "scorer/1"),
    ],
)
def test_a_fault_changes_no_reply(llm, cluster, calm, fault, address):
    before = whole(llm)
    num_replays = 0 if "scheduler" in fault + address else llm.status()["totals"]["replays"]
    assert replies_despite(llm, LOAD, lambda: strike(cluster, fault, address, before)) == (calm, calm)
    assert address == "proposer/0" or llm.status()["totals"]["replays"] > num_replays
    await_replacement(llm, address, before)
    drafts = llm.status()["speculation"]["drafts"]
    assert replies(llm, *LOAD) == calm
    assert llm.status()["speculation"]["drafts"] > drafts
    assert llm.status()["totals"]["prefix_cache_hits"] > 0


@pytest.mark.parametrize(
    "action",
    [
        pytest.param(lambda: 1 / 0, id="raises"),
        pytest.param(lambda: sys.exit(1), id="ends its thread"),
        pytest.param(lambda: time.sleep(9999), id="never returns"),
    ],
)
def test_a_scorer_whose_pass_is_broken_is_replaced_and_fails_no_request(llm, calm, action):
    before = whole(llm)
    assert replies_despite(llm, LOAD, lambda: sabotage(llm, "scorer/0", action)) == (calm, calm)
    await_replacement(llm, "scorer/0", before)


@pytest.mark.timeout(300 + 60 * NUM_FAULTS)
def test_random_faults_change_no_reply(llm, cluster, calm):
    """The load never rests, so replacements also join in the middle of replies."""
    with under_load(llm, LOAD, calm):
        inflict_at_random(llm, cluster, NUM_FAULTS, seed=1)


def test_a_scorer_is_added_under_load_and_leaves_after_it(llm, model, calm):
    options = {"max_num_seqs": 4, "scale_up_delay": 0.2, "scale_down_delay": 1, "num_threads": 1}
    with LLM(model, scorer={"max_replicas": 2, "labels": {"work": "control"}}, **options) as elastic:
        num_groups = num_placement_groups()
        with under_load(elastic, UNCONSTRAINED, calm[:-1]):
            wait_until(lambda: "scorer/1" in actors(elastic), seconds=120)
            assert num_placement_groups() == num_groups + 1
        wait_until(lambda: "scorer/1" not in actors(elastic) and num_placement_groups() == num_groups)


def test_a_lost_node_changes_no_reply_and_fails_only_a_service_with_no_other_place(llm, cluster, model, calm):
    options = {"scorer": {"resources": {"spare": 1}}, "recovery_timeout": 1, "num_threads": 1}
    with LLM(model, placement="fused", **options) as fused:
        whole(llm)
        with under_load(llm, LOAD, calm, rest=4):
            cluster.remove_node(cluster.spare)
            with pytest.raises(ServiceError, match="no scheduler for 1 s"):
                replies(fused, *UNCONSTRAINED)
            wait_until(lambda: len(actors(llm)) < len(ADDRESSES))
        cluster.add_spare()
        wait_until(lambda: is_serving(fused), seconds=240)
        assert replies(fused, *UNCONSTRAINED) == calm[:-1]
    whole(llm)
    assert replies(llm, *LOAD) == calm


def is_serving(llm):
    with contextlib.suppress(ServiceError):
        return not llm.status()["missing"]


def num_placement_groups():
    return sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())

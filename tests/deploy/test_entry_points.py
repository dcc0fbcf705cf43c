"""The manifests' nodes and commands on a real Ray cluster, with this test as the operator and the kubelet."""

import contextlib
import itertools
import json
import re
import shlex
import sys
from unittest import mock

import httpx2
import pytest

from scripts.check_manifests import DEPLOY, render
from tests.deploy.support import config_text, groups, one, server_container
from tests.server.support import running_server
from tests.support import vendors
from tests.support.cluster import Cluster, wait_until
from tests.support.engine import greedy, local, reply

pytestmark = pytest.mark.slow  # each starts a cluster

BODY = {"prompt": "the quick brown fox", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
BATCH = {"mode": "batch", "batch": {"input": "/data/in", "output": "/data/out"}}
KEY = "the key in the Secret"
# Makes the reservations in its argument, and prints the group and the size of all that the cluster holds.
_FIND_GROUPS = """
import json, sys, ray
ray.init(sys.argv[1], log_to_driver=False)
group_of = {node["NodeID"]: node["Labels"]["outrider/group"] for node in ray.nodes()}
asked = [ray.util.placement_group([b], bundle_label_selector=[labels]) for b, labels in json.loads(sys.argv[2])]
assert all(each.wait(60) for each in asked)
made = [each for each in ray.util.placement_group_table().values() if each["state"] == "CREATED"]
print(json.dumps([(group_of[each["bundles_to_node_id"][0]], *each["bundles"][0].items()) for each in made]))
""".strip()


@pytest.fixture(scope="module")
def values(tiny_model):
    return {"config": {"model": tiny_model(), "num_threads": 1}}


@pytest.fixture(scope="module")
def expected(tiny_model):
    with local(tiny_model()) as llm:
        return reply(llm, BODY["prompt"], greedy(max_tokens=8)).text


def node_of(group):
    resources = {name: int(amount) for name, amount in group["resources"].items()}
    return {"num_cpus": resources.pop("CPU"), "resources": resources, "labels": group["labels"]}


@contextlib.contextmanager
def cluster_of(manifests, vendor_env=None):
    """`vendor_env` stands for an accelerator's image. The head, the CPU workers and the clients go without."""
    head, *workers = groups(manifests)
    with Cluster(**node_of(head), takes_jobs=any(each["kind"] == "RayJob" for each in manifests)) as cluster:
        for group in workers:
            with mock.patch.dict(cluster.env, vendor_env if vendor_env and group["groupName"] != "cpu" else {}):
                cluster.add_node(**node_of(group))
        yield cluster


def as_mounted(words, manifests, folder):
    """A pod's command, with `folder` in place of its volumes."""
    (folder / "config.yaml").write_text(config_text(manifests))
    return [re.sub(r"/etc/outrider|^/data", str(folder), word) for word in words]


@contextlib.contextmanager
def server_on(cluster, manifests, folder):
    program, command, *flags = as_mounted(server_container(manifests)["command"], manifests, folder)
    assert (program, command) == ("outrider", "serve")
    here = {"ray://llm-head-svc:10001": cluster.client_address, "0.0.0.0": "127.0.0.1", "8000": "0"}
    flags = [f"{name}={here.get(value, value)}" for name, value in (flag.split("=") for flag in flags)]
    with (
        running_server(folder / "log", *flags, env=cluster.env | {"OUTRIDER_API_KEY": KEY}) as (_, url),
        httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http,
    ):
        yield http


def reservations(cluster, *more):
    found = cluster.run(sys.executable, "-c", _FIND_GROUPS, cluster.address, json.dumps(more))
    assert found.returncode == 0, found.stderr
    return sorted((group, *itertools.chain(*sorted(sizes))) for group, *sizes in json.loads(found.stdout))


def answer(http):
    return http.post("/v1/completions", json=BODY).json()["choices"][0]["text"]


def answer_of_job(cluster, manifests, folder):
    (folder / "in").write_text(json.dumps(BODY))
    command = as_mounted(shlex.split(one(manifests, "RayJob")["spec"]["entrypoint"]), manifests, folder)
    job = cluster.run("ray", "job", "submit", "--address", cluster.dashboard_url, "--", *command)
    assert job.returncode == 0, job.stdout + job.stderr
    return json.loads((folder / "out").read_text())["response"]["body"]["choices"][0]["text"]


def test_the_server_serves_and_asks_for_a_restart_when_the_head_is_lost(values, expected, tmp_path):
    manifests = render(values=values)
    probe = server_container(manifests)["livenessProbe"]["httpGet"]["path"]
    with contextlib.ExitStack() as head:
        cluster = head.enter_context(cluster_of(manifests))
        with server_on(cluster, manifests, tmp_path) as http:
            assert answer(http) == expected
            assert http.get(probe, headers={"Authorization": ""}).status_code == 200
            assert http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
            assert reservations(cluster) == [("cpu", "CPU", 2), ("cpu", "CPU", 6), *[("head", "CPU", 1)] * 2]
            charted = re.findall(r"(?:vllm|outrider):\w+", (DEPLOY / "chart/dashboards/outrider.json").read_text())
            assert set(charted) <= set(re.findall(r"^([\w:]+)\{", http.get("/metrics").text, re.MULTILINE))
            head.close()
            wait_until(lambda: http.get(probe).status_code == 503)


def test_each_group_gets_the_work_meant_for_it_and_the_job_runs(values, expected, tmp_path):
    manifests = render("accelerators", BATCH | {"config": values["config"] | {"tensor_parallel_size": 2}})
    wanted = [("ai100", "QAIC", 1), ("amd", "GPU", 1), ("gaudi", "HPU", 1), ("nvidia", "GPU", 1)]
    with cluster_of(manifests) as cluster:
        asked = (({name: count}, {"outrider/group": group}) for group, name, count in wanted)
        assert reservations(cluster, *asked) == wanted
        assert answer_of_job(cluster, manifests, tmp_path) == expected


def test_the_gaudi_example_serves(values, expected, tmp_path):
    small = {"max_model_len": 64, "scorer": {"device_options": vendors.FEW_BUCKETS}}
    manifests = render("gaudi", {"config": values["config"] | small})
    with (
        cluster_of(manifests, vendors.environment(tmp_path)) as cluster,
        server_on(cluster, manifests, tmp_path) as http,
    ):
        assert answer(http) == expected
        assert ("gaudi", "CPU", 6, "HPU", 1) in reservations(cluster)


def test_the_ai100_example_runs_a_job_with_both_models_on_one_device(values, expected, tiny_model, tmp_path):
    drafting = {"speculative_config": {"model": tiny_model(noise=0.02)}}
    manifests = render("ai100", BATCH | {"config": values["config"] | drafting})
    with cluster_of(manifests, vendors.environment(tmp_path) | {"QAIC_VISIBLE_DEVICES": "0"}) as cluster:
        assert answer_of_job(cluster, manifests, tmp_path) == expected
    programs = [json.loads(path.read_text()) for path in tmp_path.rglob("programqpc.bin")]
    assert sorted((each["is_tlm"], each["num_cores"]) for each in programs) == [(False, 5), (True, 11)]

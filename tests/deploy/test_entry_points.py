"""The manifests' nodes and commands on a real Ray cluster, with this test as the operator and the kubelet."""

import contextlib
import json
import re
import shlex
import sys

import httpx2
import pytest

from scripts.check_manifests import DEPLOY, render
from tests.api.support import running_server
from tests.deploy.support import config_text, groups, one, server_container
from tests.support.cluster import Cluster, wait_until
from tests.support.engine import greedy, local, reply

BODY = {"prompt": "the quick brown fox", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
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
def cluster_of(manifests):
    head, *workers = groups(manifests)
    with Cluster(**node_of(head)) as cluster:
        for group in workers:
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
    return sorted((group, *size) for group, size in json.loads(found.stdout))


def answer(http):
    return http.post("/v1/completions", json=BODY).json()["choices"][0]["text"]


def test_the_server_serves_and_comes_back_on_a_new_head(values, expected, tmp_path):
    manifests = render(values=values)
    probe = server_container(manifests)["livenessProbe"]["httpGet"]["path"]
    with contextlib.ExitStack() as first_head:
        cluster = first_head.enter_context(cluster_of(manifests))
        with server_on(cluster, manifests, tmp_path) as http:
            assert answer(http) == expected
            assert http.get(probe, headers={"Authorization": ""}).status_code == 200
            assert http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
            assert reservations(cluster) == [("cpu", "CPU", 2), ("cpu", "CPU", 6), *[("head", "CPU", 1)] * 2]
            charted = re.findall(r"(?:vllm|outrider):\w+", (DEPLOY / "chart/dashboards/outrider.json").read_text())
            assert set(charted) <= set(re.findall(r"^([\w:]+)\{", http.get("/metrics").text, re.MULTILINE))
            first_head.close()
            wait_until(lambda: http.get(probe).status_code == 503)
    with cluster_of(manifests) as cluster, server_on(cluster, manifests, tmp_path) as http:
        assert answer(http) == expected


def test_each_group_gets_the_work_meant_for_it_and_the_job_runs(values, expected, tmp_path):
    batch = {"mode": "batch", "batch": {"input": "/data/in", "output": "/data/out"}}
    manifests = render("accelerators", batch | {"config": values["config"] | {"tensor_parallel_size": 2}})
    (tmp_path / "in").write_text(json.dumps(BODY))
    wanted = [("ai100", "QAIC", 1), ("amd", "GPU", 1), ("gaudi", "HPU", 1), ("nvidia", "GPU", 1)]
    with cluster_of(manifests) as cluster:
        asked = (({name: count}, {"outrider/group": group}) for group, name, count in wanted)
        assert reservations(cluster, *asked) == wanted
        command = as_mounted(shlex.split(one(manifests, "RayJob")["spec"]["entrypoint"]), manifests, tmp_path)
        job = cluster.run("ray", "job", "submit", "--address", cluster.dashboard_url, "--", *command)
        assert job.returncode == 0, job.stdout + job.stderr
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"][0]["text"] == expected

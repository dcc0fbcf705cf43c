"""The commands on a real Ray head with token authentication."""

import json

import httpx2
import psutil

from tests.api.support import running_server
from tests.batch.support import expected_texts, jsonl, requests, texts_of
from tests.support.cluster import Cluster, wait_until


def test_one_job_leaves_a_service_and_others_use_it(llm, model, tmp_path):
    lines, folder, output = requests(6), tmp_path / "job", tmp_path / "out.jsonl"
    expected = expected_texts(llm, lines)
    folder.mkdir()
    (folder / "in.jsonl").write_bytes(jsonl(lines))
    with Cluster(takes_jobs=True) as cluster:

        def submit(*arguments):
            options = ["--address", cluster.dashboard_url, "--working-dir", "."]
            return cluster.run("ray", "job", "submit", *options, "--", "outrider", *arguments, cwd=folder)

        started = submit("serve", model, "--name=shared", "--placement=fused", "--num-threads=1")
        assert started.returncode == 0, started.stdout + started.stderr

        refused = submit("batch", "--name=shared", "-i", "in.jsonl", "-o", "out.jsonl")
        assert refused.returncode != 0 and "temporary copy" in refused.stdout
        finished = submit("batch", "--name=shared", "-i", "in.jsonl", "-o", str(output))
        assert "6 succeeded" in finished.stdout, finished.stdout + finished.stderr
        assert texts_of(output.read_bytes()) == expected

        address = f"--address={cluster.address}"
        report = json.loads(cluster.run("outrider", "status", "--json", address).stdout)
        assert (report["name"], report["requests"]) == ("shared", {"running": 0, "waiting": 0})
        assert "scheduler" in cluster.run("outrider", "status", "shared", address).stdout

        with running_server(tmp_path / "log", "--name=shared", address, env=cluster.env) as (server, url):
            body = {key: value for key, value in lines[0].items() if key != "custom_id"}
            assert httpx2.post(f"{url}/v1/completions", json=body).json()["choices"][0]["text"] == expected[0][1]
            assert cluster.run("outrider", "stop", "shared", address).returncode == 0
            wait_until(lambda: not any(psutil.pid_exists(actor["pid"]) for actor in report["actors"]))
            assert httpx2.get(f"{url}/health", timeout=60).status_code == 503
            server.terminate()
            assert server.wait(60) == 0

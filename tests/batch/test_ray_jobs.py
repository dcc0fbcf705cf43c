"""The commands on a real Ray head with token authentication."""

import json
import re
import runpy
import sys
from pathlib import Path

import httpx2
import psutil
import pytest

from outrider import SamplingParams
from tests.batch.support import expected_texts, jsonl, requests, results_of
from tests.server.support import running_server
from tests.support.cluster import Cluster, wait_until

EXAMPLE = str(Path(__file__).parents[2] / "examples/extract_records.py")
NUM_DOCUMENTS = 120


def check_the_example(cluster, llm, folder):
    cluster.env["RAY_API_SERVER_ADDRESS"] = cluster.dashboard_url
    run = cluster.run(sys.executable, EXAMPLE, folder, str(NUM_DOCUMENTS), "--name=shared")
    assert f"Extracted {NUM_DOCUMENTS} of {NUM_DOCUMENTS} invoices" in run.stdout, run.stdout + run.stderr
    assert NUM_DOCUMENTS // 2 <= int(re.search(r"(\d+) done by an earlier run", run.stdout)[1]) < NUM_DOCUMENTS

    results = results_of((folder / "replies.jsonl").read_bytes())
    assert [result["custom_id"] for result in results] == [f"invoice-{number}" for number in range(NUM_DOCUMENTS)]
    request_for = runpy.run_path(EXAMPLE)["request_for"]
    for result in results[::20]:
        request = request_for(result["index"])
        params = SamplingParams(temperature=0, max_tokens=None, structured_outputs=request["structured_outputs"])
        [output] = llm.chat(request["messages"], params, use_tqdm=False)
        assert result["response"]["body"]["choices"][0]["message"]["content"] == output.outputs[0].text


@pytest.mark.slow
def test_one_job_leaves_a_service_and_others_use_it(llm, model, tmp_path):
    lines, folder = requests(1), tmp_path / "job"
    expected = expected_texts(llm, lines)
    folder.mkdir()
    (folder / "in.jsonl").write_bytes(jsonl(lines))
    with Cluster(takes_jobs=True) as cluster:

        def submit(*arguments):
            options = ["--address", cluster.dashboard_url, "--working-dir", "."]
            return cluster.run("ray", "job", "submit", *options, "--", "outrider", *arguments, cwd=folder)

        # Few requests run at once, so that the example's job still has work left when it is stopped.
        started = submit("serve", model, "--name=shared", "--placement=fused", "--num-threads=1", "--max-num-seqs=2")
        assert started.returncode == 0, started.stdout + started.stderr

        refused = submit("batch", "--name=shared", "-i", "in.jsonl", "-o", "out.jsonl")
        assert refused.returncode != 0 and "temporary copy" in refused.stdout
        check_the_example(cluster, llm, tmp_path / "invoices")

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

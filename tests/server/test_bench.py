"""`outrider bench`, on a real server and on a handle."""

import json
from collections import Counter

import pytest
from typer.testing import CliRunner

from outrider import ConfigError, ServiceError
from outrider.batch.request_file import read_jobs
from outrider.bench.figures import figures_of
from outrider.bench.timing import Reply, Run
from outrider.cli import app

BODY = {"messages": [{"role": "user", "content": "again and " * 12}], "max_tokens": 30, "ignore_eos": True}


def bench(folder, *arguments, bodies=(BODY,) * 2):
    lines = [json.dumps(body | {"id": "x", "task": task}) for task in ("[b]$one", "two") for body in bodies]
    (folder / "in.jsonl").write_text("\n".join(lines))
    files = ["-i", str(folder / "in.jsonl"), "-o", str(folder / "out.json")]
    result = CliRunner().invoke(app, ["bench", *arguments, *files], catch_exceptions=False)
    return result.stdout, json.loads((folder / "out.json").read_text())["runs"]


def test_a_server_is_timed_cold_at_each_concurrency(url, tmp_path):
    table, runs = bench(tmp_path, "--url", f"{url}/v1", "-c", "1", "-c", "4")
    assert [(run["concurrency"], run["cached_tokens"], run["errors"]) for run in runs] == [(1, 0, []), (4, 0, [])]
    assert "[b]$one" in table and (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_handle_reports_acceptance_and_where_time_goes(model, tmp_path):
    speculation = ["--draft", model, "--speculative-config", '{"adaptive": false, "num_speculative_tokens": 3}']
    _, (run,) = bench(tmp_path, model, "--placement", "local", *speculation)
    assert len(run["acceptance_by_position"]) == 3 and 0.5 < run["acceptance_by_position"][0] <= 1
    assert run["by_source"]["draft_model"]["accepted"] > 20
    assert run["step_ms"].keys() >= {"drafting", "pass", "logits"} and run["cached_tokens"] == 0


def test_a_failed_request_fails_the_command_and_keeps_the_figures(url, tmp_path):
    with pytest.raises(ServiceError, match="some requests failed"):
        bench(tmp_path, "--url", url, bodies=(BODY, BODY | {"top_p": 7}))
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert len(run["errors"]) == 2 and "top_p" in run["errors"][0] and run["tokens_per_second"] > 0


def test_the_figures_of_known_timings():
    replies = [
        Reply("a", [1.0, 1.5, 3.0], 3.0, {"prompt_tokens": 100, "completion_tokens": 21}),
        Reply("b", [2.0, 3.0], 3.0, {"prompt_tokens": 50, "completion_tokens": 41}),
    ]
    figures = figures_of(Run(2, replies, 4.0, Counter()))
    assert figures["tokens_per_second"] == 62 / 4
    assert figures["overall"] == pytest.approx(
        {
            "decode_tokens_per_second": 20,  # of 10 and 40
            "prompt_tokens_per_second": 50,  # of 100 and 25
            "first_token_ms": 1500,
            "first_token_p99_ms": 1990,
            "gap_ms": 1000,
            "gap_p99_ms": 1490,
        }
    )


def test_a_file_as_people_save_it(tmp_path):
    path, line = tmp_path / "in.jsonl", json.dumps({"prompt": "a\u2028b"}, ensure_ascii=False)
    path.write_bytes(f"\ufeff{line}\r\n\r\n{line}\r\n".encode())
    assert [job.body["prompt"] for job in read_jobs(path, [], None, 0)] == ["a\u2028b"] * 2
    path.write_text(f"{line}\n\n{{")
    with pytest.raises(ConfigError, match="line 3"):
        read_jobs(path, [], None, 0)

import gzip
import subprocess
from contextlib import closing

import msgspec
import pytest

from outrider.batch import runner
from outrider.batch.backlog import Shard
from outrider.batch.job import Job
from outrider.batch.storage import BatchError
from outrider.errors import Failure, ServiceError
from outrider.protocol.messages import SCHEDULER_LOST
from tests.batch.support import expected_texts, jsonl, requests, results_of, run_job, texts_of
from tests.server.support import ENGINE_FLAGS, MESSAGES, NEVER_VALID, ScriptedService
from tests.support.cluster import BIN, kill_tree, wait_until


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl(requests(5)))
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results" / "out.jsonl"


def test_each_bad_line_gets_an_error_result_and_the_rest_finish(llm, source, output):
    chat = {"messages": MESSAGES, "max_tokens": 3}
    cases = [
        ({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat}, "a", 200, None),
        ({"custom_id": "long", "prompt": [5] * 16384}, "long", 400, "context"),
        ({"custom_id": 7, "prompt": "a", "structured_outputs": {"json": {"enum": []}}}, 7, 400, "enum"),
        (b'{"custom_id": "cut", "prom', None, 400, "JSON"),
        (b'{"prompt": "caf\xe9"}', None, 400, "UTF-8"),
        ({"custom_id": "a", "prompt": "again"}, None, 400, "line 2 already"),
        ({"custom_id": "url", "url": "/v1/embeddings", "body": {}}, "url", 400, "url"),
        ({"text": "a"}, "request-7", 400, "prompt or messages"),
        ({"prompt": "a", "max_tokens": 99, "structured_outputs": {"json": NEVER_VALID}}, "request-8", 422, "pattern"),
        (chat | {"stream": True}, "request-9", 200, None),
    ]
    source.write_bytes(b"\n" + jsonl(case[0] for case in cases))
    assert "2 succeeded, 8 failed" in run_job(llm, source, output)
    for number, (result, (_, *expected, cause)) in enumerate(
        zip(results_of(output.read_bytes()), cases, strict=True), 2
    ):
        assert [result["custom_id"], result["response"]["status_code"]] == expected
        error = result["error"]
        assert (error["line"] == number and cause in error["message"]) if cause else not error
    summary = run_job(llm, source, output)
    assert "(10 done by an earlier run): 2 succeeded, 8 failed" in summary
    assert "first failure is at line 3: the prompt has 16384 tokens" in summary


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("windows.jsonl", lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n \r\n")),
        ("unended[1].jsonl", bytes.strip),
        ("packed.jsonl.gz", gzip.compress),
    ],
)
def test_the_way_a_file_is_saved_changes_nothing(llm, source, output, name, save):
    source.with_name(name).write_bytes(save(source.read_bytes()))
    run_job(llm, source.with_name(name), output)
    assert texts_of(output.read_bytes()) == expected_texts(llm, requests(5))
    assert "5 done by an earlier run" in run_job(llm, source, output)


def test_an_output_cut_at_any_byte_resumes(llm, source, output):
    run_job(llm, source, output)
    whole = output.read_bytes()
    result_end = whole.index(b"\n")
    for size in [0, 1, 30, result_end, result_end + 1, result_end + 2, *range(50, len(whole), 173), len(whole) - 1]:
        output.write_bytes(whole[:size])
        run_job(llm, source, output)
        assert texts_of(output.read_bytes()) == texts_of(whole)
        assert output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


def test_a_killed_command_resumes(llm, model, source, output):
    lines = requests(600, max_tokens=12)
    source.write_bytes(jsonl(lines))
    command = [BIN / "outrider", "batch", model, *ENGINE_FLAGS, "--max-num-seqs=2", "-i", source, "-o", output]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: (output.exists() and output.stat().st_size) or process.poll() is not None, seconds=240)
        finally:
            kill_tree(process.pid)
    assert 0 < output.read_bytes().count(b"\n") < len(lines)
    run_job(llm, source, output)
    assert texts_of(output.read_bytes()) == expected_texts(llm, lines)


def test_another_jobs_output_is_left_alone(llm, source, output):
    run_job(llm, source, output, shard=(0, 2))
    output.write_bytes(before := output.read_bytes()[:-9])
    other_source = source.with_name("other")
    other_source.write_bytes(jsonl(requests(5, seed=9)))
    other_model = ScriptedService(msgspec.structs.replace(llm.info, fingerprint="other")).handle()
    for cause, handle, path, options in [
        ("another input", llm, other_source, {"shard": (0, 2)}),
        ("shard", llm, source, {"shard": (1, 2)}),
        ("another model", other_model, source, {"shard": (0, 2)}),
        ("sampling flags", llm, source, {"shard": (0, 2), "temperature": 0}),
    ]:
        with pytest.raises(BatchError, match=cause):
            run_job(handle, path, output, **options)
        assert output.read_bytes() == before
    for data in (b"my notes", source.read_bytes()):
        output.write_bytes(data)
        with pytest.raises(BatchError, match="other than a batch result"):
            run_job(llm, source, output)
        assert output.read_bytes() == data


def test_a_job_that_cannot_work_does_not_start(llm, source, output):
    with closing(Job(str(source), str(output), Shard(), {})), pytest.raises(BatchError, match="another job"):
        run_job(llm, source, output)
    with pytest.raises(BatchError, match="cannot read"):
        run_job(llm, source.with_name("missing"), output)
    source.write_text(source.read_text(), encoding="utf-16")
    with pytest.raises(BatchError, match="must be UTF-8"):
        run_job(llm, source, output)


def test_shards_split_the_input(llm, source, tmp_path):
    for index in range(3):
        run_job(llm, source, tmp_path / f"out{index}", shard=(index, 3))
    assert texts_of(b"".join(path.read_bytes() for path in tmp_path.glob("out*"))) == expected_texts(llm, requests(5))


def test_flags_fill_only_what_a_line_leaves_unset(llm, source, output):
    source.write_bytes(jsonl([{"prompt": "a"}, {"messages": MESSAGES}, {"prompt": "a", "max_tokens": 2}]))
    assert "3 were cut off" in run_job(llm, source, output, max_tokens=5, ignore_eos=True)
    usages = [result["response"]["body"]["usage"] for result in results_of(output.read_bytes())]
    assert [usage["completion_tokens"] for usage in usages] == [5, 5, 2]


def test_a_line_goes_on_from_its_tokens_when_the_scheduler_is_lost(llm, source, output):
    source.write_bytes(jsonl(requests(1)))
    service = ScriptedService(llm.info, ["before ", SCHEDULER_LOST], ["after", "stop"])
    assert "cut off" not in run_job(service.handle(), source, output)
    assert texts_of(output.read_bytes()) == [("r0", "before after")]


def test_trouble_in_the_service_does_not_become_a_result(llm, source, output, monkeypatch):
    monkeypatch.setattr(runner, "_RETRY_SECONDS", 0)
    source.write_bytes(jsonl(requests(1)))
    lost, full = [Failure("service", "lost")], [Failure("overloaded", "full")]
    with pytest.raises(ServiceError):
        run_job(ScriptedService(llm.info, lost, is_up=False).handle(), source, output)
    with pytest.raises(ServiceError, match="no scorer"):
        run_job(ScriptedService(llm.info, *[lost] * 3, missing=["scorer"]).handle(), source, output)
    run_job(ScriptedService(llm.info, *[full] * 5, lost, ["at last", "stop"]).handle(), source, output)
    assert texts_of(output.read_bytes()) == [("r0", "at last")]

"""Fuzzes the way from a file's bytes to its results."""

import json
import tracemalloc
from contextlib import closing

from hypothesis import example, given, settings
from hypothesis import strategies as st

from outrider.batch import backlog
from outrider.batch.backlog import Shard
from outrider.batch.job import Job
from outrider.server import bodies
from tests.batch.support import jsonl, requests, results_of, run_job
from tests.server.support import MESSAGES

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def objects(**usual):
    return st.fixed_dictionaries({}, optional={name: st.one_of(value, value, VALUES) for name, value in usual.items()})


BODY_FIELDS = {"prompt": st.just("a"), "messages": st.just(MESSAGES), "stream": st.booleans()}
IDS = st.sampled_from(["a", "a\0b", 1, 2**70, "request-1"])
URLS = st.sampled_from(["/v1/completions", "/v1/chat/completions"])
OBJECTS = objects(custom_id=IDS, **BODY_FIELDS) | objects(
    custom_id=IDS, method=st.just("POST"), url=URLS, body=objects(**BODY_FIELDS)
)
WHOLE = (OBJECTS | VALUES).map(lambda value: json.dumps(value).encode())
DAMAGED = st.builds(lambda data, at, junk: data[:at] + junk + data[at + 1 :], WHOLE, st.integers(0, 40), st.binary())
LINES = st.one_of(WHOLE, WHOLE, DAMAGED).map(lambda data: data.translate(None, b"\r\n"))


@settings(max_examples=60)
@given(st.lists(LINES, max_size=8))
@example([b'{"custom_id": %b, "prompt": "a"}' % (b"9" * digits) for digits in (30, 4300, 5000)])
@example([b'{"custom_id": "\\ud800"}', b"[" * 9999, b'{"prompt": "a", "temperature": 1e999}', b"\xef\xbb\xbf", b"\0"])
def test_any_line_gets_one_result_and_harms_no_other(llm, tmp_path_factory, lines):
    folder = tmp_path_factory.mktemp("fuzz")
    lines = [*lines, b'{"custom_id": "last", "prompt": "a"}']
    (folder / "in").write_bytes(jsonl(lines))
    run_job(llm, folder / "in", folder / "out", max_tokens=1)
    written = (folder / "out").read_bytes()

    numbers = [number for number, line in enumerate(lines, 1) if line.decode("utf-8-sig", "replace").strip()]
    results = results_of(written)
    for index, (number, result) in enumerate(zip(numbers, results, strict=True)):
        assert result["index"] == index
        if result["error"]:
            assert (result["error"]["line"], result["response"]["status_code"]) == (number, 400)
        else:
            custom_id = json.loads(lines[number - 1]).get("custom_id")
            assert result["custom_id"] == (f"request-{index}" if custom_id is None else custom_id)
    ids = [result["custom_id"] for result in results if result["custom_id"] is not None]
    assert len(set(ids)) == len(ids) and not results[-1]["error"]
    run_job(llm, folder / "in", folder / "out", max_tokens=1)
    assert (folder / "out").read_bytes() == written


def test_a_line_over_the_limit_is_refused_without_being_held(llm, tmp_path, monkeypatch):
    limit = 10_000
    for module in (bodies, backlog):
        monkeypatch.setattr(module, "MAX_BODY_BYTES", limit)
    good = jsonl([{"prompt": "a", "max_tokens": 1}]).strip()
    lines = [good.ljust(limit), good.ljust(limit + 1), good.rjust(1000 * limit), *requests(1)]
    (tmp_path / "in").write_bytes(jsonl(lines))
    tracemalloc.start()
    with closing(Job(str(tmp_path / "in"), str(tmp_path / "out"), Shard(), {})) as job:
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        job.run(llm)
    results = results_of((tmp_path / "out").read_bytes())
    assert [result["response"]["status_code"] for result in results] == [200, 413, 413, 200]
    assert peak_bytes < 100 * limit

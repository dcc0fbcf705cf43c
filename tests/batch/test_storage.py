"""A fault in storage is reported as what it is."""

import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from outrider.batch.backlog import Backlog, Shard
from outrider.batch.storage import BatchError, Location
from tests.batch.support import jsonl, requests

INPUT = jsonl(requests(3))


def count_lines(url):
    with closing(Backlog(Location(str(url)), Shard())) as backlog:
        return backlog.num_lines


@pytest.fixture
def web():
    """A URL of the input, and the statuses that its server answers with first."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(statuses.pop() if statuses else 200)
            self.send_header("Content-Length", str(len(INPUT)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(INPUT)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/in.jsonl", statuses
        server.shutdown()


def test_a_busy_web_server_is_asked_again(web):
    url, statuses = web
    statuses += [503] * 2
    assert count_lines(url) == 3


def test_a_forbidden_input_is_not_called_missing(web):
    url, statuses = web
    statuses += [403] * 2
    with pytest.raises(BatchError, match=r"403.*Forbidden"):
        count_lines(url)


def test_a_store_gets_no_option_that_it_may_not_know(monkeypatch):
    class Strict(MemoryFileSystem):
        """Like SFTP's, which hands its options to paramiko, and connects at once."""

        cachable, is_up = False, True

        def __init__(self):
            super().__init__()
            if not self.is_up:
                raise ConnectionRefusedError("nobody listens")

    monkeypatch.setitem(_registry, "strict", Strict)
    assert isinstance(Location("strict://in.jsonl").fs, Strict)
    Strict.is_up = False
    with pytest.raises(BatchError, match="nobody listens"):
        Location("strict://in.jsonl")


def test_a_full_temporary_folder_is_named_and_the_input_is_not_blamed(tmp_path, monkeypatch):
    database = sqlite3.connect("")
    database.execute("PRAGMA max_page_count = 8")
    monkeypatch.setattr(sqlite3, "connect", lambda _: database)
    monkeypatch.delenv("SQLITE_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "in.jsonl").write_bytes(jsonl(requests(2000)))
    with closing(database), pytest.raises(BatchError, match=f"copy of the input in {tmp_path}: .*full. Set TMPDIR"):
        count_lines(tmp_path / "in.jsonl")

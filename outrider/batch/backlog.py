"""The lines that still need a result. They wait on disk, so memory does not grow with the input."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

from outrider.batch.lines import Line, custom_id_of
from outrider.batch.storage import BatchError, Location
from outrider.server.bodies import MAX_BODY_BYTES, parse_object
from outrider.server.errors import ApiError


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1


@contextlib.contextmanager
def _reporting_temporary_file() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        choices = (os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp", "/usr/tmp", "/tmp")
        folder = next((each for each in choices if each and os.access(each, os.W_OK)), ".")  # as SQLite chooses
        message = f"cannot keep a copy of the input in {folder}: {error}. Set TMPDIR to a folder with room for it"
        raise BatchError(message) from None


class Backlog:
    """Reads the input once, so that neither a later change to it nor a dropped connection can affect the job."""

    def __init__(self, source: Location, shard: Shard) -> None:
        self._source = source
        self._shard = shard
        self._database = sqlite3.connect("")  # a temporary file that goes with the process, however that ends
        self._database.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE lines (position INTEGER PRIMARY KEY, number INTEGER, data BLOB, first_use INTEGER);
            CREATE TABLE ids (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
        """)
        self.digest = source.attempt("read", self._read)
        with _reporting_temporary_file():
            self.num_lines: int = self._database.execute("SELECT count(*) FROM lines").fetchone()[0]

    def __iter__(self) -> Iterator[Line]:
        with _reporting_temporary_file():
            for row in self._database.execute("SELECT * FROM lines ORDER BY position"):
                yield Line(*row)

    def remove(self, index: int) -> bool:
        """Whether the line was still there."""
        with _reporting_temporary_file():
            return self._database.execute("DELETE FROM lines WHERE position = ?", (index,)).rowcount == 1

    def close(self) -> None:
        self._database.close()

    @_reporting_temporary_file()
    def _read(self) -> str:
        if self._source.fs.info(self._source.path)["type"] == "directory":  # a store would open it as an empty file
            raise BatchError(f"the input {self._source.url} is a folder")
        self._database.executescript("DELETE FROM lines; DELETE FROM ids;")  # this may be a second attempt
        # A byte that is not UTF-8 is kept, and fails only its own line.
        options = {"compression": "infer", "encoding": "utf-8", "errors": "surrogateescape"}
        with self._source.fs.open(self._source.path, "rt", **options) as file:
            return self._store(_requests_in(file))

    def _store(self, requests: Iterable[tuple[int, bytes]]) -> str:
        digest = hashlib.sha256()
        first_error, has_object = None, False
        for index, (number, data) in enumerate(requests):
            first_use = number
            digest.update(data + b"\n")
            try:
                fields, has_object = parse_object(data), True
                first_use = self._first_use(str(custom_id_of(fields, index)), number)
            except ApiError as error:
                first_error = first_error or f"line {number}: {error}"
            if index % self._shard.count == self._shard.index:
                self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?)", (index, number, data, first_use))
        if first_error and not has_object:
            raise BatchError(f"{self._source.url} must be UTF-8 text with one JSON object on each line ({first_error})")
        digest.update(f"{self._shard.index}/{self._shard.count}".encode())
        return digest.hexdigest()[:16]

    def _first_use(self, custom_id: str, number: int) -> int:
        if self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (custom_id, number)).rowcount:
            return number
        return self._database.execute("SELECT number FROM ids WHERE id = ?", (custom_id,)).fetchone()[0]


def _requests_in(file: TextIO) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number. Of one that is too long, only enough to be refused for that."""
    pieces = iter(lambda: file.readline(MAX_BODY_BYTES + 1), "")
    for number, text in enumerate(pieces, 1):
        if len(text) > MAX_BODY_BYTES and not text.endswith("\n"):
            next((piece for piece in pieces if piece.endswith("\n")), None)  # skips the rest
        else:
            text = text.lstrip("\ufeff").strip()  # joined files have a BOM at each seam
        if text:
            yield number, text.encode(errors="surrogateescape")

"""Where results go: the end of a local file, or numbered parts in an object store."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

from fsspec.utils import infer_compression

from outrider.batch.storage import BatchError, Location

_PART_BYTES = 16 << 20
_PART_SECONDS = 10.0
_PART_NAME = re.compile(r"part-(\d{8})\.jsonl")


class Output(Protocol):
    def results(self) -> Iterator[bytes]:
        """What is there already. The last result may be cut short, and then has no newline."""

    def start(self) -> None:
        """Called once the results are known to be this job's. Nothing is changed before that."""

    def write(self, result: bytes) -> None: ...

    def tick(self) -> None:
        """Called about once a second."""

    def close(self) -> None: ...


def open_output(location: Location) -> Output:
    if infer_compression(location.path):
        raise BatchError(f"the output is not compressed, so it cannot be named {location.url}")
    if location.is_local:
        return location.attempt("write to", lambda: FileOutput(location))
    return location.attempt("list", lambda: PartsOutput(location))


class FileOutput:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._num_whole_bytes = 0
        path = Path(location.path).resolve()
        if "/runtime_resources/working_dir_files/" in str(path):
            raise BatchError(
                f"{location.url} is in the Ray job's working directory, a temporary copy that Ray deletes. Give an "
                "absolute path on storage that lasts, such as /mnt/shared/out.jsonl, or a URL such as s3://bucket/out"
            )
        if os.path.lexists(location.path) and not path.is_file():
            raise BatchError(f"the output {location.url} must be a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file: BinaryIO = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise BatchError(f"another job is writing to {location.url}") from None

    def results(self) -> Iterator[bytes]:
        with self._location.reporting("read"):
            self._file.seek(0)
            for result in self._file:
                self._num_whole_bytes += len(result) if result.endswith(b"\n") else 0
                yield result

    def start(self) -> None:
        with self._location.reporting("write to"):
            self._file.truncate(self._num_whole_bytes)

    def write(self, result: bytes) -> None:
        with self._location.reporting("write to"):
            self._file.write(result)
            self._file.flush()

    def tick(self) -> None:
        pass

    def close(self) -> None:
        with self._location.reporting("write to"), self._file:
            os.fsync(self._file.fileno())


class PartsOutput:
    """A part is written whole and never replaced, so of two jobs on one output, the slower one stops."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._folder = location.path.rstrip("/")
        self._unsaved = bytearray()
        self._last_save = time.monotonic()
        try:
            entries = location.fs.ls(self._folder, detail=True)
        except FileNotFoundError:
            entries = []
        paths = [entry["name"] for entry in entries if entry["type"] != "directory"]
        if self._folder in paths:
            raise BatchError(f"{location.url} is an object, but the output at a URL is a folder of parts")
        names = (path.rpartition("/")[2] for path in paths)
        self._numbers = sorted(int(match[1]) for match in map(_PART_NAME.fullmatch, names) if match)
        self._next_number = max(self._numbers, default=0) + 1

    def results(self) -> Iterator[bytes]:
        for number in self._numbers:
            read = partial(self._location.fs.cat_file, self._path(number))
            yield from self._location.attempt("read", read).splitlines(keepends=True)

    def start(self) -> None:
        """An empty first part shows that the store takes writes, before any work depends on that."""
        if not self._numbers:
            self._save()

    def write(self, result: bytes) -> None:
        self._unsaved += result
        if len(self._unsaved) >= _PART_BYTES:
            self._save()

    def tick(self) -> None:
        if self._unsaved and time.monotonic() >= self._last_save + _PART_SECONDS:
            self._save()

    def close(self) -> None:
        if self._unsaved:
            self._save()

    def _path(self, number: int) -> str:
        return f"{self._folder}/part-{number:08}.jsonl"

    def _save(self) -> None:
        data, self._unsaved = bytes(self._unsaved), bytearray()
        path, fs = self._path(self._next_number), self._location.fs

        def create() -> None:
            # Stores word a refusal to overwrite in different ways, and some do overwrite, so each attempt looks first.
            try:
                stored = fs.cat_file(path)
            except (FileNotFoundError, PermissionError):  # S3 may say the latter of a missing key; the write decides
                fs.pipe_file(path, data, mode="create")
            else:
                if stored != data:  # or else it is our own write, whose answer was lost
                    raise BatchError(f"another job is writing to {self._location.url}")

        self._location.attempt("write to", create)
        self._next_number += 1
        self._last_save = time.monotonic()

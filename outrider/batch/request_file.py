"""Reads a whole file of requests: JSON Lines of bodies or batch lines, each with an optional `id` and `task`."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from outrider.batch.lines import request_of
from outrider.errors import ConfigError
from outrider.server.bodies import parse_object
from outrider.server.errors import ApiError, Json


@dataclass(frozen=True)
class TaskRequest:
    task: str
    path: str
    body: Json


def read_by_task(file: Path) -> dict[str, list[TaskRequest]]:
    by_task: dict[str, list[TaskRequest]] = {}
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {file} as UTF-8 text: {error}") from None
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                fields = parse_object(line.encode())
                fields.pop("id", None)
                task = str(fields.pop("task", "all"))
                by_task.setdefault(task, []).append(TaskRequest(task, *request_of(fields)))
            except ApiError as error:
                raise ConfigError(f"{file}, line {number}: {error}") from None
    if not by_task:
        raise ConfigError(f"{file} has no requests")
    return by_task


def interleave(tasks: Iterable[list[TaskRequest]]) -> list[TaskRequest]:
    """Tasks take turns, so that any stretch of the list is a mixed load."""
    return [request for turn in itertools.zip_longest(*tasks) for request in turn if request]


def read_jobs(file: Path, tasks: list[str], per_task: int | None, skip: int) -> list[TaskRequest]:
    by_task = read_by_task(file)
    if unknown := set(tasks) - by_task.keys():
        raise ConfigError(f"{file} has no task {min(unknown)!r}, only {', '.join(by_task)}")
    if not (requests := interleave(by_task[task][skip:][:per_task] for task in tasks or by_task)):
        raise ConfigError(f"{file} has no requests after the {skip} that are skipped")
    return requests

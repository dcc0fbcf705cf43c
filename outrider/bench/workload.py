"""The requests to time."""

from pathlib import Path

from outrider.batch.request_file import TaskRequest, interleave, read_by_task
from outrider.errors import ConfigError


def read_jobs(file: Path, tasks: list[str], per_task: int | None, skip: int) -> list[TaskRequest]:
    by_task = read_by_task(file)
    if unknown := set(tasks) - by_task.keys():
        raise ConfigError(f"{file} has no task {min(unknown)!r}, only {', '.join(by_task)}")
    if not (requests := interleave(by_task[task][skip:][:per_task] for task in tasks or by_task)):
        raise ConfigError(f"{file} has no requests after the {skip} that are skipped")
    return requests

"""The requests to time: JSON Lines of request bodies or batch lines, each with an optional `id` and `task`."""

from dataclasses import dataclass
from pathlib import Path

from outrider.batch.lines import request_of
from outrider.errors import ConfigError
from outrider.server.bodies import parse_object
from outrider.server.errors import ApiError, Json


@dataclass(frozen=True)
class Job:
    task: str
    path: str
    body: Json


def read_jobs(file: Path, tasks: list[str], per_task: int | None, skip: int) -> list[Job]:
    """Tasks take turns, so that any stretch of the list is a mixed load."""
    by_task: dict[str, list[Job]] = {}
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
                by_task.setdefault(task, []).append(Job(task, *request_of(fields)))
            except ApiError as error:
                raise ConfigError(f"{file}, line {number}: {error}") from None
    if unknown := set(tasks) - by_task.keys():
        raise ConfigError(f"{file} has no task {min(unknown)!r}, only {', '.join(by_task)}")
    chosen = [by_task[task][skip:][:per_task] for task in tasks or by_task]
    if not any(chosen):
        raise ConfigError(f"{file} has no requests")
    return [jobs[turn] for turn in range(max(map(len, chosen))) for jobs in chosen if turn < len(jobs)]

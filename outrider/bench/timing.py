"""Runs the requests and notes when their text arrives."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families
from tqdm import tqdm

from outrider.batch.request_file import TaskRequest
from outrider.bench.targets import Target
from outrider.errors import ServiceError
from outrider.server.endpoints import CHAT_PATH
from outrider.server.errors import Json

Counters = Counter[tuple[str, str]]  # by metric name, and the position, source or phase that it is split by


@dataclass
class Reply:
    task: str
    arrivals: list[float] = field(default_factory=list)  # of the chunks with text, in seconds from the start
    seconds: float = 0.0
    usage: Json = field(default_factory=dict)
    error: str | None = None


@dataclass
class Run:
    concurrency: int
    replies: list[Reply]
    seconds: float
    counters: Counters  # what the run added to the target's metrics


async def warm_up(target: Target, jobs: list[TaskRequest]) -> str:
    """With a prompt of its own, and a grammar if any request has one. Returns the model's name."""
    path = jobs[0].path
    body = {"messages": [{"role": "user", "content": "Count to ten."}]} if path == CHAT_PATH else {"prompt": "1 2"}
    job = TaskRequest("", path, body | {"max_tokens": 16})
    name = await target.prepare(job)
    await _time_request(target, job)
    if any("response_format" in job.body for job in jobs):
        await _time_request(target, TaskRequest("", job.path, job.body | {"response_format": {"type": "json_object"}}))
    return name


async def run(target: Target, jobs: list[TaskRequest], concurrency: int) -> Run:
    before, slots = await _counters(target), asyncio.Semaphore(concurrency)
    with tqdm(total=len(jobs), desc=f"{concurrency} at a time", unit="request", disable=None, leave=False) as bar:

        async def run_one(job: TaskRequest) -> Reply:
            async with slots:
                reply = await _time_request(target, job)
            bar.update()
            return reply

        started = time.perf_counter()
        replies = await asyncio.gather(*map(run_one, jobs))
        seconds = time.perf_counter() - started
    return Run(concurrency, replies, seconds, await _counters(target) - before)


async def _time_request(target: Target, job: TaskRequest) -> Reply:
    reply, started = Reply(job.task), time.perf_counter()
    try:
        async for chunk in target.stream(job):
            reply.usage = chunk.get("usage") or reply.usage
            if any(map(_has_text, chunk.get("choices") or ())):
                reply.arrivals.append(time.perf_counter() - started)
    except (ServiceError, ValueError) as error:
        reply.error = str(error)
    reply.seconds = time.perf_counter() - started
    if not reply.usage:
        reply.error = reply.error or "the stream had no usage, so its tokens cannot be counted"
    return reply


def _has_text(choice: Json) -> bool:
    return bool(choice.get("text")) or any(value for key, value in choice.get("delta", {}).items() if key != "role")


async def _counters(target: Target) -> Counters:
    counters: Counters = Counter()
    for family in text_string_to_metric_families(await target.metrics()):
        for sample in family.samples if family.type == "counter" else ():
            label = next((sample.labels[key] for key in ("position", "source", "phase") if key in sample.labels), "")
            counters[sample.name.removesuffix("_total"), label] += sample.value  # type: ignore[assignment]
    return counters

"""One service through its launcher's handle, HTTP and a batch job, taking turns.

It also measures what grammars cost. It needs a running Ray cluster, and stops the service at the end.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import aiohttp

from outrider import LLM, Chat, SamplingParams
from outrider.batch.backlog import Shard
from outrider.batch.job import Job as BatchJob
from outrider.batch.request_file import TaskRequest, read_jobs
from outrider.bench import figures, targets, timing
from outrider.cluster import remote

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("requests", type=Path)
parser.add_argument("--draft", required=True)
parser.add_argument("--address", default="auto")
parser.add_argument("--port", type=int, default=8765)
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

NAME, MAX_TOKENS = "ways-in", 48
OUTRIDER = [sys.executable, "-m", "outrider"]


def jobs_of(tasks, per_task):
    jobs = read_jobs(args.requests, tasks, per_task, skip=0)
    return [TaskRequest(job.task, job.path, job.body | {"temperature": 0, "max_tokens": MAX_TOKENS}) for job in jobs]


async def take_turns(title, contenders, concurrency):
    runs = {name: [] for name in contenders}
    for turn in range(args.rounds):
        for name, (target, jobs) in list(contenders.items())[:: -1 if turn % 2 else 1]:
            runs[name].append(figures.figures_of(await timing.run(target, jobs, concurrency)))
    for name, results in runs.items():
        decode, first = (
            statistics.median(run["overall"][key] for run in results)
            for key in ("decode_tokens_per_second", "first_token_ms")
        )
        whole = statistics.median(run["tokens_per_second"] for run in results)
        print(
            f"{title}, {name}: decode {decode:.1f}, end to end {whole:.1f} tokens/s, first token {first:.0f} ms",
            flush=True,
        )


async def compare_ways(llm):
    async with aiohttp.ClientSession() as session:
        ways = {
            "handle": targets.HandleTarget(llm),
            "HTTP": targets.ServerTarget(session, f"http://127.0.0.1:{args.port}"),
        }
        for way in ways.values():
            await timing.warm_up(way, jobs_of(["json"], 1))
        for streams, jobs in ((1, jobs_of(["math", "code"], 1)), (16, jobs_of(["chat", "math"], 8))):
            await take_turns(f"{streams} streams", {name: (way, jobs) for name, way in ways.items()}, streams)


async def measure_grammars(llm):
    handle, jobs = targets.HandleTarget(llm), jobs_of(["json"], 16)
    free = [TaskRequest(job.task, job.path, job.body | {"response_format": None}) for job in jobs]
    await take_turns("json", {"with schemas": (handle, jobs[:2]), "without": (handle, free[:2])}, 1)
    step = figures.figures_of(await timing.run(handle, jobs, 16))["step_ms"]
    print(f"masks at 16 streams: {step['masks']:.2f} ms of a {sum(step.values()):.0f} ms step")

    large = {"type": "object", "properties": {f"key{index}": {"type": "string"} for index in range(400)}}
    # One token from one token, so that only its compile costs anything.
    slow = TaskRequest("", "/v1/completions", {"prompt": "a", "max_tokens": 1, "structured_outputs": {"json": large}})
    stream = jobs_of(["chat"], 2)
    calm = figures.figures_of(await timing.run(handle, stream, 1))["overall"]
    compiling = asyncio.ensure_future(timing.run(handle, [slow], 1))
    busy = figures.figures_of(await timing.run(handle, stream, 1))["overall"]
    print(f"gaps, median and p99: {calm['gap_ms']:.0f} and {calm['gap_p99_ms']:.0f} ms calm,", end=" ")
    print(f"{busy['gap_ms']:.0f} and {busy['gap_p99_ms']:.0f} ms beside a compile (finished: {compiling.done()})")
    compiling.cancel()


def compare_batch(llm, folder):
    bodies = [job.body for job in jobs_of(["chat", "math"], 8)]
    seconds = {"generate": [], "batch": []}
    for turn in range(args.rounds):
        chats = [Chat(messages=body["messages"], cache_salt=uuid.uuid4().hex) for body in bodies]
        started = time.perf_counter()
        llm.generate(chats, SamplingParams(temperature=0, max_tokens=MAX_TOKENS), use_tqdm=False)
        seconds["generate"].append(time.perf_counter() - started)
        lines = (json.dumps(body | {"cache_salt": uuid.uuid4().hex}) for body in bodies)
        (folder / "in.jsonl").write_text("\n".join(lines))
        started = time.perf_counter()
        BatchJob(str(folder / "in.jsonl"), str(folder / f"out{turn}.jsonl"), Shard(0, 1), {}).run(llm)
        seconds["batch"].append(time.perf_counter() - started)
    print(
        f"batch: {statistics.median(seconds['generate']) / statistics.median(seconds['batch']):.0%} of generate's speed"
    )


with LLM(args.model, speculative_config={"model": args.draft}, name=NAME, address=args.address) as llm:
    # The server reaches the service through a handle of its own, so HTTP's figures bound a remote handle's.
    command = [*OUTRIDER, "serve", "--name", NAME, "--address", args.address, "--port", str(args.port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr if line.startswith("Serving"))
            threading.Thread(target=server.stderr.read, daemon=True).start()  # or a full pipe would block it
            asyncio.run(compare_ways(llm))
            asyncio.run(measure_grammars(llm))
            with tempfile.TemporaryDirectory() as folder:
                compare_batch(llm, Path(folder))
        finally:
            server.terminate()
            remote.stop(NAME, args.address)

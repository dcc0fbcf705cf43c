"""CPU time and memory of requests at a usual size and at ten times that, and of refusals past each limit.

The model is tiny and has a sliding window, so that no job needs more than linear time. Linux only.
"""

import asyncio
import json
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
from starlette.testclient import TestClient

from outrider import LLM, SamplingParams
from outrider.conformance.tiny import save_model
from outrider.server.app import create_app

MAX_GROWTH, MAX_REFUSAL_SECONDS, MEMORY_CAP = 20, 3, 1 << 30
STRING = {"type": "string"}


def text(**fields):
    return "/v1/completions", {"prompt": "a", "max_tokens": 1, "seed": 0, "ignore_eos": True} | fields


def chat(**fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | fields


def constrained(schema):
    return text(max_tokens=8, structured_outputs={"json": schema})


def names(count):
    return [f"k{index}" for index in range(count)]


def tools(count):
    parameters = {"type": "object", "properties": {"a": STRING}}
    return [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in names(count)]


def tagged(name):
    return {"type": "object", "properties": {"kind": {"const": name}, "a": STRING}, "required": ["kind"]}


GROWING = {
    "prompt tokens": (4000, lambda n: text(prompt=[2 + index * n % 293 for index in range(n)])),
    "reply tokens, streamed": (400, lambda n: text(max_tokens=n, stream=True, logprobs=1, frequency_penalty=0.1)),
    "stop strings": (25, lambda n: text(max_tokens=400, stop=[name.rjust(1024, "e") for name in names(n)])),
    "prompts, with running usage": (
        200,
        lambda n: text(prompt=names(n), stream=True, stream_options={"continuous_usage_stats": True}),
    ),
    "required keys": (50, lambda n: constrained({"properties": dict.fromkeys(names(n), STRING), "required": names(n)})),
    "optional keys": (50, lambda n: constrained({"properties": dict.fromkeys(names(n), STRING)})),
    "enum values": (1000, lambda n: constrained({"enum": names(n)})),
    "cases of a tagged union": (30, lambda n: constrained({"oneOf": list(map(tagged, names(n)))})),
    "tools": (20, lambda n: chat(tools=tools(n))),
    "messages": (100, lambda n: chat(messages=[{"role": "user", "content": f"{n} {name}"} for name in names(n)])),
    "tool results": (100, lambda n: chat(messages=[{"role": "tool", "content": f"{n} {name}"} for name in names(n)])),
}
REFUSED = {
    "a 40 MB body": lambda: text(prompt="a" * 40_000_000),
    "a prompt of 30 MB": lambda: text(prompt="a b" * 10_000_000),
    "a prompt of ten contexts": lambda: text(prompt="a" * 655_360),
    "5 million token ids": lambda: text(prompt=[5] * 5_000_000),
    "a million prompts": lambda: text(prompt=["a"] * 1_000_000),
    "a million stop strings": lambda: text(stop=names(1_000_000)),
    "a million bad biases": lambda: text(logit_bias=dict.fromkeys(names(1_000_000), 1)),
    "5 million bad messages": lambda: chat(messages=[1] * 5_000_000),
    "500,000 messages": lambda: chat(messages=[{"role": "user", "content": "a"}] * 500_000),
    "60,000 tool results": lambda: chat(messages=[{"role": "tool", "content": "a" * 400}] * 60_000),
    "a million unknown fields": lambda: chat(messages=[dict.fromkeys(names(1_000_000), 1)]),
    "100,000 tools": lambda: chat(tools=tools(100_000)),
    "a schema of 10 MB": lambda: constrained({"enum": names(1_000_000)}),
    "a schema 100 deep": lambda: constrained('{"items":' * 100 + "{}" + "}" * 100),
    "2,000 alternatives": lambda: constrained({"oneOf": list(map(tagged, names(2000)))}),
}


async def queue(llm, count, max_tokens):
    """A caller for each request. Those with long replies leave, one at a time, once all are queued."""
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    callers = [asyncio.create_task(llm.agenerate("a", params)) for _ in range(count)]
    await asyncio.sleep(0)
    for caller in callers if max_tokens > 1 else ():
        caller.cancel()
    await asyncio.wait(callers)
    llm.status(timeout=None)


def cpu_seconds():
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:4]) for worker in workers)


def measure(work, *arguments):
    """Its result, its CPU seconds with those of the grammar workers, and the rise of this process's peak in MB."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, started = psutil.Process().memory_info().rss, cpu_seconds()
    result = work(*arguments)
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return result, cpu_seconds() - started, max(peak - resident, 0) / 1e6


def post(http, path, body):
    data = json.dumps(body).encode()
    return measure(lambda: http.post(path, content=data))


def answered(http, request):
    response, *costs = post(http, *request)
    assert response.is_success, response.text
    return costs


def grows_linearly(title, size, costs_at):
    (small, small_mb), (large, large_mb) = costs_at(size), costs_at(10 * size)
    seconds = f"{small:5.2f} to {large:5.2f} s ({large / small:4.1f}x)"
    print(f"{title:28} {size:5} to {10 * size:5}: {seconds}, {small_mb:3.0f} to {large_mb:3.0f} MB", flush=True)
    return large / small <= MAX_GROWTH


def is_refused_quickly(http, title, request):
    response, seconds, megabytes = post(http, *request)
    print(f"{title:28} {response.status_code} in {seconds:4.2f} s, {megabytes:3.0f} MB: {response.text[21:100]}")
    return response.is_client_error and seconds <= MAX_REFUSAL_SECONDS


def main(folder):
    model = save_model(Path(folder), "mistral", max_position_embeddings=65536)
    with LLM(model, placement="local", num_threads=1) as llm, TestClient(create_app(llm), "http://localhost") as http:
        answered(http, chat(tools=tools(1), max_tokens=8))  # loads all that is loaded on first use
        passes = [
            grows_linearly(title, size, lambda n, make=make: answered(http, make(n)))
            for title, (size, make) in GROWING.items()
        ] + [
            grows_linearly(title, 1000, lambda n, limit=limit: measure(asyncio.run, queue(llm, n, limit))[1:])
            for title, limit in (("queued requests", 1), ("queued, then cancelled", 1000))
        ]
        cap = psutil.Process().memory_info().vms + MEMORY_CAP
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        passes += [is_refused_quickly(http, title, make()) for title, make in REFUSED.items()]
    print(f"{sum(passes)} of {len(passes)} grow at most {MAX_GROWTH}x, or are refused within {MAX_REFUSAL_SECONDS} s")
    return all(passes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(temporary))

"""Tokens a second for each feature, through the handle, HTTP and a batch job, for one request and for many.

Prompts are cached beforehand and nothing is drafted, so that a feature's own cost shows.
"""

import argparse
import asyncio
import contextlib
import io
import json
import ssl
import tempfile
import threading
import time
from pathlib import Path

import httpx2
import uvicorn
from rich.console import Console
from rich.table import Table

from outrider import LLM, Chat, SamplingParams
from outrider.batch.backlog import Shard
from outrider.batch.job import Job
from outrider.batch.request_file import read_jobs
from outrider.server.app import create_app

TLS = ssl.create_default_context()  # unused, but each client would otherwise spend its time making one
NOTE = {"type": "object", "properties": {"note": {"type": "string", "minLength": 300}}, "required": ["note"]}
FEATURES = {
    "greedy": {},
    "sampling": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.3},
    "256 stops": {"stop": [f"<<{number}>>" for number in range(256)]},
    "20 logprobs": {"logprobs": 20},
    "regex": {"structured_outputs": {"regex": "[a-z ,.]{600}"}},
    "schema": {"structured_outputs": {"json": NOTE}},
    "tool call": {"tools": [{"type": "function", "function": {"name": "save", "parameters": NOTE}}]},
}
FEATURES["tool call"]["tool_choice"] = "required"


def by_handle(llm, bodies, _url):
    fields = {key: value for key, value in bodies[0].items() if key not in Chat.model_fields}
    chats = [Chat(**{key: body[key] for key in body.keys() - fields}) for body in bodies]
    llm.generate(chats, SamplingParams(**fields), use_tqdm=False)


def by_http(_llm, bodies, url):
    async def post_all():
        async with httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=TLS) as http:
            posts = (http.post("/v1/chat/completions", json=_for_api(body) | {"stream": True}) for body in bodies)
            for response in await asyncio.gather(*posts):
                response.raise_for_status()

    asyncio.run(post_all())


def by_batch(llm, bodies, _url):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        Path(folder, "in").write_text("\n".join(json.dumps(_for_api(body)) for body in bodies))
        with contextlib.closing(Job(f"{folder}/in", f"{folder}/out.jsonl", Shard(), {})) as job:
            job.run(llm)


def _for_api(body):
    return body | {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else body


def speed(way, llm, bodies, url):
    before, started = llm.status()["totals"]["generation_tokens"], time.perf_counter()
    way(llm, bodies, url)
    seconds = time.perf_counter() - started
    return (llm.status()["totals"]["generation_tokens"] - before) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("requests", type=Path, help="JSON Lines with messages; the last ones are used")
    parser.add_argument("--many", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--port", type=int, default=8093)
    args = parser.parse_args()
    chats = [{"messages": job.body["messages"]} for job in read_jobs(args.requests, [], None, 0)[-args.many :]]
    ways, sizes = {"handle": by_handle, "HTTP": by_http, "batch": by_batch}, (1, args.many)
    table = Table("", *(f"{name}, {size}" for size in sizes for name in ways))
    with LLM(args.model, placement="local", speculative_config={"method": "none"}) as llm:
        server = uvicorn.Server(uvicorn.Config(create_app(llm), port=args.port, log_level="warning"))
        threading.Thread(target=server.run, daemon=True).start()
        url = f"http://127.0.0.1:{args.port}"
        for name, fields in FEATURES.items():
            bodies = [chat | {"temperature": 0, "seed": 1, "max_tokens": args.max_tokens} | fields for chat in chats]
            by_handle(llm, [body | {"max_tokens": 1} for body in bodies], url)
            speeds = (speed(way, llm, bodies[:size], url) for size in sizes for way in ways.values())
            table.add_row(name, *(f"{each:.0f}" for each in speeds))
        server.should_exit = True
    Console(width=120).print(table)


if __name__ == "__main__":
    main()

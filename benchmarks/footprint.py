"""The time from `LLM(...)` to a first token, and the memory of all processes after a mixed load."""

import argparse
import time
from pathlib import Path

import psutil

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("requests", type=Path)
parser.add_argument("--draft", required=True)
args = parser.parse_args()


def print_memory(when):
    own = psutil.Process()
    total = sum(process.memory_full_info().pss for process in [own, *own.children(recursive=True)])
    print(f"PSS {when}: {total / 1e9:.2f} GB")


started = time.perf_counter()
from outrider import LLM, SamplingParams  # noqa: E402

with LLM(args.model, speculative_config={"model": args.draft}) as llm:
    next(llm.stream("Hello"))
    print(f"first token after {time.perf_counter() - started:.1f} s")
    print_memory("at the start")
    from outrider.batch.request_file import read_jobs

    for job in read_jobs(args.requests, ["chat", "math", "summary", "code", "edit"], per_task=2, skip=0):
        llm.chat(job.body["messages"], SamplingParams(temperature=0, max_tokens=128), use_tqdm=False)
    print_memory("after ten requests")

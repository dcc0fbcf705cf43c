"""What overlap, a second scorer and a spare are worth, and what distance between nodes costs."""

import argparse
import os
import signal
import time
from typing import Any

import numpy as np

from outrider import LLM, SamplingParams

PROMPTS = [
    f"Write a long explanation of {topic} for a reader aged {age}."
    for age in range(10, 90, 10)
    for topic in ("tides", "binary search", "inflation", "photosynthesis")
]
PLAIN = {"method": "none"}
ONE_CORE = {"num_cpus": 1}


def start(args: argparse.Namespace, **options: Any) -> LLM:
    llm = LLM(args.model, address=args.address, max_model_len=512, enable_prefix_caching=False, **options)
    tokens_per_second(llm, [PROMPTS[:2]], 8)  # warms up the chat template too
    return llm


def params(num_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)


def tokens_per_second(llm: LLM, batches: list[list[str]], num_tokens: int) -> float:
    started = time.perf_counter()
    for prompts in batches:
        llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params(num_tokens), use_tqdm=False)
    return num_tokens * sum(map(len, batches)) / (time.perf_counter() - started)


def overlap(args: argparse.Namespace) -> None:
    """A proposer and a scorer on a core each."""
    for is_on in (False, True):
        options = {"scorer": ONE_CORE, "proposer": ONE_CORE, "overlap": is_on}
        with start(args, speculative_config={"model": args.draft}, **options) as llm:
            before = llm.status()["seconds"]["drafting"]
            alone = tokens_per_second(llm, [[prompt] for prompt in PROMPTS[:4]], args.tokens)
            status = llm.status()
            together = tokens_per_second(llm, [PROMPTS[:8]], args.tokens)
        waited = (status["seconds"]["drafting"] - before) / (4 * args.tokens)
        print(
            f"overlap {is_on}: one request {alone:.1f} tokens/s, waiting {1000 * waited:.2f} ms a token for drafts, "
            f"hit rate {status['speculation']['ahead']['hit_rate']:.0%}; eight requests {together:.1f} tokens/s"
        )


def replicas(args: argparse.Namespace) -> None:
    """Two one-core scorers against one, with 32 requests and no drafter."""
    speeds = []
    for count in (1, 2):
        with start(args, speculative_config=PLAIN, scorer=ONE_CORE | {"replicas": count}) as llm:
            speeds.append(tokens_per_second(llm, [PROMPTS], args.tokens))
    print(f"one scorer {speeds[0]:.1f} tokens/s, two {speeds[1]:.1f}: {speeds[1] / speeds[0]:.2f}x")


def failover(args: argparse.Namespace) -> None:
    """The longest pause in a stream whose scorer is killed while a spare runs. Run it on the scorers' machine."""
    with start(args, speculative_config=PLAIN, scorer=ONE_CORE | {"replicas": 2}) as llm:
        # Which of the two has the stream is not reported, so each is killed in turn.
        for address in ("scorer/0", "scorer/1"):
            while len(pids := {actor["address"]: actor["pid"] for actor in llm.status()["actors"]}) < 4:
                time.sleep(0.5)
            arrivals = []
            for _ in llm.stream(PROMPTS[0], params(args.tokens)):
                arrivals.append(time.perf_counter())
                if len(arrivals) == args.tokens // 2:
                    os.kill(pids[address], signal.SIGKILL)
            gaps = np.diff(arrivals)
            print(f"{address} killed: longest pause {gaps.max():.3f} s with the replay, median {np.median(gaps):.3f} s")
            while pids[address] in [actor["pid"] for actor in llm.status()["actors"]]:
                time.sleep(0.1)


def distance(args: argparse.Namespace) -> None:
    """A scorer on the node labelled outrider=far of the cluster at --address, and the rest on outrider=near."""
    near = {"labels": {"outrider": "near"}}
    roles = {"scorer": {"labels": {"outrider": "far"}}, "proposer": near, "scheduler": near, "sampler": near}
    with start(args, speculative_config={"model": args.draft}, **roles) as llm:
        alone = tokens_per_second(llm, [[prompt] for prompt in PROMPTS[:4]], args.tokens)
        metrics = [output.metrics for output in llm.generate(PROMPTS, params(args.tokens), use_tqdm=False)]
    first = np.percentile([each.time_to_first_token for each in metrics], [50, 99])
    later = np.percentile([each.decode_time / (args.tokens - 1) for each in metrics], [50, 99])
    print(f"one request {alone:.1f} tokens/s")
    print(f"32 requests, median and 99th percentile: first token {first.round(3)} s, each later one {later.round(4)} s")


def main() -> None:
    figures = {figure.__name__: figure for figure in (overlap, replicas, failover, distance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--address")
    args = parser.parse_args()
    figures[args.figure](args)


if __name__ == "__main__":
    main()

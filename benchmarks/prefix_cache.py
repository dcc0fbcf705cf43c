"""The first token after a cached prefix, and what caching costs when nothing hits."""

import argparse
import random
import statistics
import time

from outrider import LLM, SamplingParams


def seconds(llm: LLM, prompts: list[list[int]], max_tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    started = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prefix", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    generator = random.Random(0)

    def tokens(count: int) -> list[int]:
        return generator.choices(range(2, 256), k=count)

    options = {"placement": "local", "speculative_config": {"method": "none"}, "max_model_len": args.prefix + 256}
    with LLM(args.model, **options) as caching, LLM(args.model, enable_prefix_caching=False, **options) as plain:
        cold, warm, overheads = [], [], []
        for llm in (caching, plain):
            seconds(llm, [tokens(64)], 4)
        for repeat in range(args.repeats):
            prefix = tokens(args.prefix)
            cold.append(seconds(caching, [prefix + tokens(8)], 1))
            warm.append(seconds(caching, [prefix + tokens(8)], 1))
            prompts = [tokens(128) for _ in range(4)]
            order = (caching, plain) if repeat % 2 else (plain, caching)
            spent = {llm: seconds(llm, prompts, 32) for llm in order}
            overheads.append(spent[caching] / spent[plain] - 1)
    cold_seconds, warm_seconds = statistics.median(cold), statistics.median(warm)
    print(f"first token: {cold_seconds:.3f} s cold, {warm_seconds:.3f} s warm, {cold_seconds / warm_seconds:.1f}x")
    print(f"cost without hits: {statistics.median(overheads):+.1%} ({min(overheads):+.1%} to {max(overheads):+.1%})")


if __name__ == "__main__":
    main()

"""Speculation against Outrider's own plain decoding. The services take turns, so both meet the same noise."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from outrider import LLM, Chat, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("requests", type=Path, help="JSON Lines with messages and a task")
parser.add_argument("--draft", required=True)
parser.add_argument("--useless", action="store_true", help="also try the drafter with random weights")
parser.add_argument("--streams", type=int, nargs="+", default=[1])
parser.add_argument("--rounds", type=int, default=4)
parser.add_argument("--max-tokens", type=int, default=64)
parser.add_argument("--context", type=int, help="put summary requests end to end, to about this many tokens")
args = parser.parse_args()

requests = [json.loads(line) for line in filter(str.strip, args.requests.read_text(encoding="utf-8-sig").split("\n"))]
tasks = [
    [request["messages"][-1]["content"] for request in requests if request["task"] == task]
    for task in ("chat", "math", "code", "edit")
]
texts = [text for turn in zip(*tasks, strict=False) for text in turn]
articles = "\n\n".join(request["messages"][-1]["content"] for request in requests if request["task"] == "summary")
params = SamplingParams(temperature=0, max_tokens=args.max_tokens, ignore_eos=True)


def randomized(name, folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def ask(llm, batch):
    """Tokens a second, and the replies. One request is timed from its first token, and several end to end."""
    salts = (uuid.uuid4().hex for _ in batch)
    prompts = [
        Chat(messages=[{"role": "user", "content": text}], cache_salt=salt)
        if llm.info.model_info.chat_templates
        else {"prompt": text, "cache_salt": salt}
        for text, salt in zip(batch, salts, strict=True)
    ]
    started = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    whole = len(batch) * args.max_tokens / (time.perf_counter() - started)
    return outputs[0].metrics.tokens_per_second if len(batch) == 1 else whole, [output.outputs for output in outputs]


with contextlib.ExitStack() as stack:
    configs = {"plain": {"method": "none"}, "drafter": {"model": args.draft}}
    if args.useless:
        folder = randomized(args.draft, stack.enter_context(tempfile.TemporaryDirectory()))
        configs["useless drafter alone"] = {"method": "draft_model", "model": folder}
    services = {
        name: stack.enter_context(LLM(args.model, speculative_config=config)) for name, config in configs.items()
    }
    for llm in services.values():
        ask(llm, ["Count to ten."])
    for concurrency in args.streams:
        speeds = {name: [] for name in services}
        for turn in range(args.rounds):
            batch = texts[turn * concurrency :][:concurrency]
            if args.context:
                tokenizer = services["plain"].get_tokenizer()
                long = tokenizer.decode(tokenizer.encode(articles).ids[turn * args.context :][: args.context])
                batch = [f"{long}\n\nSummarize each of these articles."]
            results = {name: ask(services[name], batch) for name in list(services)[:: -1 if turn % 2 else 1]}
            assert all(replies == results["plain"][1] for _, replies in results.values()), "a reply changed"
            for name, (speed, _) in results.items():
                speeds[name].append(speed)
        means = {name: statistics.geometric_mean(values) for name, values in speeds.items()}
        print(
            f"{concurrency} at once:",
            ", ".join(f"{name} {x:.1f} tokens/s ({x / means['plain']:.2f}x)" for name, x in means.items()),
        )

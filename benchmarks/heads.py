"""Tokens a step and decode speed of drafters, on the requests that `outrider train` holds back. One at a time."""

import argparse
import collections
import statistics
import uuid
from pathlib import Path

from outrider import LLM, Chat, SamplingParams
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.loading import HEADS
from outrider.drafters.spec import LEARNED_METHODS
from outrider.models.checkpoint import Checkpoint
from outrider.training.answers import choose_held_back, read_requests
from tests.support.engine import cheap_drafts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("requests", type=Path, help="the chats that the draft heads were trained on")
parser.add_argument("drafters", nargs="+")
parser.add_argument("--limit", type=int, help="the most requests")
parser.add_argument("--timed", type=int, help="the most of those that are timed")
args = parser.parse_args()

requests = read_requests([args.requests])
requests = [requests[number] for number in sorted(choose_held_back(len(requests)))][: args.limit]


def ask(llm, request):
    """With no grammar, whose forced text would be drafted too."""
    chat = Chat(messages=request.body["messages"], cache_salt=uuid.uuid4().hex)
    return llm.generate(
        chat, SamplingParams(temperature=0, max_tokens=request.body.get("max_tokens", 256)), use_tqdm=False
    )[0]


def run(speculation, count=None):
    with LLM(args.model, placement="local", speculative_config=speculation) as llm:
        return [ask(llm, request) for request in requests[:count]]


def speed(outputs):
    return statistics.geometric_mean(each.metrics.tokens_per_second for each in outputs if each.metrics.decode_time)


def tokens_a_step(outputs):
    """The prefill step has no draft, and is left out."""
    counts = [output.metrics.spec_token_acceptance_counts for output in outputs]
    return sum(sum(each) - 1 for each in counts) / sum(each[0] - 1 for each in counts)


plain = run({"method": "none"})
print(f"{len(requests)} requests: {dict(collections.Counter(request.task for request in requests))}")
print(
    f"plain: {speed(plain[: args.timed]):.1f} tokens/s; lookup: {speed(run({}, args.timed)):.1f} tokens/s", flush=True
)
for drafter in args.drafters:
    files = Files(Checkpoint.resolve(drafter))
    method = next((name for name in LEARNED_METHODS if HEADS[name].recognizes(files)), "draft_model")
    with cheap_drafts():
        five_drafted = run({"model": drafter, "method": method, "num_speculative_tokens": 5})
    alone, mixed = run({"model": drafter, "method": method}, args.timed), run({"model": drafter}, args.timed)
    for outputs in (five_drafted, alone, mixed):
        assert [each.outputs for each in outputs] == [each.outputs for each in plain[: len(outputs)]], "a reply changed"
    print(
        f"{method}: {tokens_a_step(five_drafted):.2f} tokens a step with five draft tokens; under the budget, "
        f"{speed(alone):.1f} tokens/s alone and {speed(mixed):.1f} with lookup",
        flush=True,
    )

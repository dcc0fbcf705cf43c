"""Turns a run's timings into figures."""

import itertools
import statistics

import numpy as np

from outrider.bench.timing import Counters, Reply, Run
from outrider.server.errors import Json


def figures_of(run: Run) -> Json:
    """Failed requests are listed, and count in no figure."""
    replies = [reply for reply in run.replies if not reply.error]
    names = dict.fromkeys(reply.task for reply in replies)
    tasks = {name: _speeds([reply for reply in replies if reply.task == name]) for name in names}
    overall = _speeds(replies)
    for key in ("decode_tokens_per_second", "prompt_tokens_per_second"):
        speeds = [task[key] for task in tasks.values() if task[key]]
        overall[key] = statistics.geometric_mean(speeds) if speeds else None
    details = [reply.usage.get("prompt_tokens_details") or {} for reply in replies]
    return {
        "concurrency": run.concurrency,
        "tokens_per_second": _count(replies, "completion_tokens") / run.seconds,
        "tasks": tasks,
        "overall": overall,
        "cached_tokens": sum(each.get("cached_tokens") or 0 for each in details),
        "errors": [reply.error for reply in run.replies if reply.error],
        **_speculation(run.counters),
    }


def _count(replies: list[Reply], key: str) -> int:
    return sum(reply.usage[key] for reply in replies)


def _speeds(replies: list[Reply]) -> Json:
    """Decoding counts the tokens after each reply's first. A gap lies between two chunks of text."""
    waits = [reply.arrivals[0] if reply.arrivals else reply.seconds for reply in replies]
    decoding = sum(reply.seconds for reply in replies) - sum(waits)
    gaps = [later - earlier for reply in replies for earlier, later in itertools.pairwise(reply.arrivals)]
    num_decoded = _count(replies, "completion_tokens") - len(replies)
    return {
        "decode_tokens_per_second": num_decoded / decoding if decoding else None,
        "prompt_tokens_per_second": _count(replies, "prompt_tokens") / sum(waits) if waits else None,
        "first_token_ms": _milliseconds(waits, 50),
        "first_token_p99_ms": _milliseconds(waits, 99),
        "gap_ms": _milliseconds(gaps, 50),
        "gap_p99_ms": _milliseconds(gaps, 99),
    }


def _milliseconds(seconds: list[float], percentile: int) -> float | None:
    return 1000 * float(np.percentile(seconds, percentile)) if seconds else None


def _speculation(counters: Counters) -> Json:
    """Empty for whatever the target's metrics lack."""

    def split(metric: str) -> dict[str, float]:
        return {label: value for (name, label), value in counters.items() if name == metric}

    num_drafts, num_steps = counters["vllm:spec_decode_num_drafts", ""], counters["outrider:steps", ""]
    by_position, accepted = split("vllm:spec_decode_num_accepted_tokens_per_pos"), split("outrider:accepted_tokens")
    return {
        "acceptance_by_position": [by_position[position] / num_drafts for position in sorted(by_position, key=int)],
        "by_source": {
            source: {"drafted": int(count), "accepted": int(accepted.get(source, 0))}
            for source, count in split("outrider:drafted_tokens").items()
        },
        "step_ms": {phase: 1000 * seconds / num_steps for phase, seconds in split("outrider:step_seconds").items()},
    }

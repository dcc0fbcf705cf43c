"""Times steps of one stream, and the device's memory."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch

from outrider.cluster.llm import LLM
from outrider.sampling_params import SamplingParams

VERIFY_ROWS = 8
_TOKEN = 7
_PROMPT = {"prompt_token_ids": [*range(2, 114), *[_TOKEN] * 16]}
_NUM_STEPS, _NUM_ROUNDS = 32, 3
_CONTEXT = 512
_PROBE_BYTES = 1 << 30  # beyond any cache


@dataclass(frozen=True)
class Step:
    """Means over the steps of the median round."""

    step_ms: float
    pass_ms: float
    rows: float

    @property
    def host_ms(self) -> float:
        return self.step_ms - self.pass_ms


@dataclass(frozen=True)
class Timings:
    numeric_class: str
    plain: Step
    verify: Step


def time_steps(model: str, **options: Any) -> Timings:
    options = {"max_model_len": _CONTEXT, "max_num_seqs": 4, "enable_prefix_caching": False} | options
    with LLM(model, speculative_config={"method": "none"}, **options) as llm:
        numeric_class, plain = llm.status()["numeric_class"], _median_step(llm, 1, bias=None)
    lookup = {"method": "ngram", "num_speculative_tokens": VERIFY_ROWS - 1, "adaptive": False}
    with LLM(model, speculative_config=lookup, **options) as llm:
        # Made to repeat one token, even a random model accepts every guess, so each step has all its rows.
        return Timings(numeric_class, plain, _median_step(llm, VERIFY_ROWS, bias={_TOKEN: 100}))


def _median_step(llm: LLM, rows: int, bias: dict[int, float] | None) -> Step:
    """A long reply less a short one, which leaves out the prompt and the request's start and end."""

    def totals(num_steps: int) -> list[float]:
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=1 + rows * num_steps, logit_bias=bias)
        before = llm.status()
        (output,) = llm.generate(_PROMPT, params, use_tqdm=False)
        after, metrics = llm.status(), output.metrics
        pass_seconds = after["seconds"]["pass"] - before["seconds"]["pass"]
        return [metrics.decode_time, pass_seconds, metrics.spec_token_acceptance_counts[0], metrics.num_draft_tokens]

    def one_round() -> Step:
        seconds, pass_seconds, steps, guesses = (a - b for a, b in zip(totals(1 + _NUM_STEPS), totals(1), strict=True))
        return Step(1e3 * seconds / steps, 1e3 * pass_seconds / steps, 1 + guesses / steps)

    one_round()  # compiles, and captures graphs
    return sorted((one_round() for _ in range(_NUM_ROUNDS)), key=lambda step: step.step_ms)[_NUM_ROUNDS // 2]


def measure_bandwidth(torch_device: str) -> float:
    """In GB/s: how fast torch sums a large array there."""
    values = torch.ones(_PROBE_BYTES // 4, device=torch_device)

    def read(times: int) -> float:
        started = time.perf_counter()
        torch.stack([values.sum() for _ in range(times)]).cpu()
        return times * values.nbytes / (time.perf_counter() - started) / 1e9

    return statistics.median(read(4) for _ in range(5))

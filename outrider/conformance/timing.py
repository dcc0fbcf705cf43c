"""Times steps of one stream, and the device's memory."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch

from outrider.llm import LLM
from outrider.sampling_params import SamplingParams

VERIFY_ROWS = 8
_TOKEN = 7
_PROMPT = {"prompt_token_ids": [_TOKEN] * VERIFY_ROWS}  # so short that its pass may count as any other
_NUM_TOKENS, _NUM_ROUNDS = 256, 3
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
        numeric_class, plain = llm.status()["numeric_class"], _median_step(llm, bias=None)
    lookup = {"method": "ngram", "num_speculative_tokens": VERIFY_ROWS - 1, "adaptive": False}
    with LLM(model, speculative_config=lookup, **options) as llm:
        # Made to repeat one token, even a random model accepts every draft token, so each step is full.
        return Timings(numeric_class, plain, _median_step(llm, bias={_TOKEN: 100}))


def _median_step(llm: LLM, bias: dict[int, float] | None) -> Step:
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=1 + _NUM_TOKENS, logit_bias=bias)

    def one_round() -> Step:
        before = llm.status()["seconds"]["pass"]
        metrics = llm.generate(_PROMPT, params, use_tqdm=False)[0].metrics
        pass_seconds, num_passes = llm.status()["seconds"]["pass"] - before, metrics.spec_token_acceptance_counts[0]
        num_steps = num_passes - 1  # after the first token
        rows = 1 + metrics.num_draft_tokens / num_steps
        return Step(1e3 * metrics.decode_time / num_steps, 1e3 * pass_seconds / num_passes, rows)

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

"""A job's progress bar and summary."""

import sys
import time
from dataclasses import dataclass

from tqdm import tqdm

from outrider.batch.results import Result

_LOG_SECONDS = 10  # between updates, when they go to a log


@dataclass
class Tally:
    """Of all results in the output, whichever run wrote them."""

    num_results: int = 0
    num_failed: int = 0
    num_cut_off: int = 0
    first_error: str | None = None

    def add(self, result: Result) -> None:
        self.num_results += 1
        self.num_cut_off += any(choice.finish_reason == "length" for choice in result.response.body.choices)
        if result.error:
            self.num_failed += 1
            self.first_error = self.first_error or result.error.message


class Progress:
    def __init__(self, num_lines: int, tally: Tally) -> None:
        self._tally = tally
        self._num_resumed = tally.num_results
        self._num_prompt_tokens = self._num_generated_tokens = 0
        self._started = time.monotonic()
        interval = 0.2 if sys.stderr.isatty() else _LOG_SECONDS
        self._bar = tqdm(total=num_lines, initial=tally.num_results, unit=" requests", mininterval=interval, miniters=0)

    def count(self, result: Result) -> None:
        self._tally.add(result)
        self._num_prompt_tokens += result.response.body.usage.prompt_tokens
        self._num_generated_tokens += result.response.body.usage.completion_tokens
        self._bar.update()

    def tick(self) -> None:
        self._bar.set_postfix_str(f"{self._rate():.1f} tokens/s, {self._tally.num_failed} failed", refresh=False)
        self._bar.update(0)

    def close(self) -> None:
        self.tick()
        self._bar.close()

    def summary(self) -> str:
        tally = self._tally
        resumed = f" ({self._num_resumed} done by an earlier run)" if self._num_resumed else ""
        cut_off = f" {tally.num_cut_off} were cut off at their length limit." if tally.num_cut_off else ""
        first_error = f"\nThe first failure is at {tally.first_error}" if tally.first_error else ""
        return (
            f"{tally.num_results} requests{resumed}: {tally.num_results - tally.num_failed} succeeded, "
            f"{tally.num_failed} failed.{cut_off} "
            f"Read {self._num_prompt_tokens} tokens and generated {self._num_generated_tokens} "
            f"in {time.monotonic() - self._started:.1f} s, {self._rate():.1f} tokens/s.{first_error}"
        )

    def _rate(self) -> float:
        return self._num_generated_tokens / max(time.monotonic() - self._started, 1e-6)

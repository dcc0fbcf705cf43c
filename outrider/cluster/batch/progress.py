"""A job's progress bar and summary."""

import sys
import time

from tqdm import tqdm

_LOG_SECONDS = 10  # between updates, when they go to a log


class Progress:
    def __init__(self, num_lines: int, num_resumed: int, num_failed: int) -> None:
        self._num_resumed, self._num_failed = num_resumed, num_failed
        self._num_prompt_tokens = self._num_generated_tokens = 0
        self._started = time.monotonic()
        interval = 0.2 if sys.stderr.isatty() else _LOG_SECONDS
        self._bar = tqdm(total=num_lines, initial=num_resumed, unit=" requests", mininterval=interval, miniters=0)

    def count(self, has_failed: bool, num_prompt_tokens: int = 0, num_generated_tokens: int = 0) -> None:
        self._num_failed += has_failed
        self._num_prompt_tokens += num_prompt_tokens
        self._num_generated_tokens += num_generated_tokens
        self._bar.update()

    def tick(self) -> None:
        self._bar.set_postfix_str(f"{self._rate():.1f} tokens/s, {self._num_failed} failed", refresh=False)
        self._bar.update(0)

    def close(self) -> None:
        self.tick()
        self._bar.close()

    def summary(self) -> str:
        resumed = f" ({self._num_resumed} done by an earlier run)" if self._num_resumed else ""
        return (
            f"{self._bar.n} requests{resumed}: {self._bar.n - self._num_failed} succeeded, {self._num_failed} failed. "
            f"Read {self._num_prompt_tokens} tokens and generated {self._num_generated_tokens} "
            f"in {time.monotonic() - self._started:.1f} s, {self._rate():.1f} tokens/s."
        )

    def _rate(self) -> float:
        return self._num_generated_tokens / max(time.monotonic() - self._started, 1e-6)

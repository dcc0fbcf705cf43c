"""A worker's disposable copy of a request."""

from collections import Counter

import numpy as np

from outrider.protocol.messages import NewRequestData, RequestUpdate


class CachedRequestState:
    def __init__(self, key: int, new_request: NewRequestData) -> None:
        self.key = key
        self.sampling = new_request.sampling
        self.num_prompt_tokens = new_request.num_prompt_tokens
        self.cache_salt = new_request.cache_salt
        self.tokens: list[int] = []
        self._prompt_ids: np.ndarray | None = None
        self._output_counts: Counter[int] = Counter()

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    def apply(self, update: RequestUpdate) -> None:
        first_output = max(len(self.tokens), self.num_prompt_tokens)
        self.tokens += update.new_tokens
        self._output_counts.update(self.tokens[first_output:])

    def prompt_ids(self) -> np.ndarray:
        if self._prompt_ids is None:
            self._prompt_ids = np.unique(self.tokens[: self.num_prompt_tokens])
        return self._prompt_ids

    def output_counts(self, path: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The reply's distinct tokens and their counts, as if the draft tokens in `path` were committed."""
        counts = self._output_counts.copy()
        counts.update(path)
        return np.fromiter(counts, np.int64), np.fromiter(counts.values(), np.float32)

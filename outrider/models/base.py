"""What the scorer and the drafters ask of a loaded model, and the checks that every kind of runner makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from outrider.errors import ConfigError
from outrider.models.batch import Span
from outrider.models.checkpoint import ModelSpec
from outrider.models.loading import count_weight_bytes
from outrider.models.reduction import Logits
from outrider.sched.messages import Capabilities, StateUse
from outrider.sched.model_card import ModelCard

MIN_BLOCKS = 2
CACHE_SHARE = 0.5  # of the memory left after the weights
_MAX_DISTANCE = 0.15  # from the stock forward: above the noise of int8 inputs, far below that of a missed operation


class Runner(ABC):
    card: ModelCard
    capabilities: Capabilities
    max_rows: int
    num_blocks: int
    max_idle_blocks = num_states = max_idle_states = 0
    _cache_share = CACHE_SHARE

    @abstractmethod
    def forward(self, spans: list[Span]) -> Logits:
        """Float32 logits for the wanted rows, valid until the next pass."""

    @abstractmethod
    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies cache slots in order, each from one address to another."""

    @abstractmethod
    def measure_passes(self) -> dict[int, float]:
        """Seconds by number of rows. It overwrites the first cache blocks, so call it before any request."""

    def read_features(self, addresses: Sequence[int]) -> Tensor:
        """What the spec's taps left at these cache slots: bfloat16 [slots, taps * hidden size], on the host."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Ends any processes that it started, and gives back any devices that it claimed."""

    @staticmethod
    def _check_weights_fit(spec: ModelSpec, config: Any, free_bytes: int) -> None:
        name, needed = spec.checkpoint.source, count_weight_bytes(spec, config)
        if needed > free_bytes:
            raise ConfigError(
                f"too little memory: {name} needs {gb(needed)} for its weights, and {gb(free_bytes)} is free"
            )

    def _size_cache(self, spec: ModelSpec, block_bytes: int, free_bytes: int) -> int:
        sizes = self.capabilities.block_size, self.card.max_model_len, self.max_idle_blocks
        return count_blocks(spec, block_bytes, free_bytes, self._cache_share, *sizes)

    def _trial_texts(self) -> list[list[int]]:
        length = min(4, self.max_rows // 2, self.card.max_model_len)
        return np.random.default_rng(0).integers(self.card.vocab_size, size=(2, length)).tolist()

    def _find_fault(self, reference: Callable[[list[int]], np.ndarray]) -> str | None:
        """A token-mixing layer that we missed would leak one request into another, so try two together."""
        texts = self._trial_texts()
        packed = np.array(self.forward([trial_span(text, 0, [block]) for block, text in enumerate(texts)]))
        stepwise = [np.array(self.forward([trial_span([token], slot, [0])])) for slot, token in enumerate(texts[1])]
        is_same = np.array_equal(packed[len(texts[0]) :], np.concatenate(stepwise), equal_nan=True)
        if self.capabilities.is_invariant and not is_same:
            return "a request's logits depend on the rest of its batch"
        return self._compare(packed, np.concatenate([reference(text) for text in texts]), "the stock forward")

    @staticmethod
    def _compare(logits: np.ndarray, expected: np.ndarray, source: str) -> str | None:
        if not (np.isfinite(logits).all() and np.isfinite(expected).all()):
            return "its logits are not finite"
        distance = np.median((logits - expected).std(axis=1) / expected.std(axis=1))
        return f"its logits differ from {source} by {distance:.0%}" if distance > _MAX_DISTANCE else None


def count_blocks(
    spec: ModelSpec, block_bytes: int, free_bytes: int, share: float, block_size: int, context: int, max_idle: int
) -> int:
    budget = spec.kv_cache_memory_bytes or int(share * free_bytes)
    if budget > free_bytes:
        raise ConfigError(f"too little memory: kv_cache_memory_bytes is {gb(budget)}, and {gb(free_bytes)} is free")
    per_request = max(MIN_BLOCKS, -(-context // block_size))
    if budget < (per_request if spec.cache_must_hold_context else MIN_BLOCKS) * block_bytes:
        raise ConfigError(
            f"too little memory: one request of {context} tokens needs {gb(per_request * block_bytes)} of cache, "
            f"and there is {gb(budget)}, enough for {budget // block_bytes * block_size} tokens. "
            "Lower max_model_len or raise kv_cache_memory_bytes"
        )
    return min(budget // block_bytes, (per_request + 1) * spec.max_num_seqs + max_idle)


def trial_span(tokens: list[int], first_slot: int, blocks: Sequence[int]) -> Span:
    """It wants all its logits, and keeps any recurrent state in the slot with its first block's number."""
    state = StateUse(blocks[0] if first_slot else None, first_slot, blocks[0], first_slot + len(tokens))
    return Span(tokens, first_slot, blocks, range(len(tokens)), state=state)


def gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.3g} GB"

"""What the scorer and the drafters ask of a loaded model, and the checks that every kind of runner makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from outrider.models.batch import Span
from outrider.models.checkpoint import ModelSpec
from outrider.models.memory import CACHE_SHARE, count_blocks
from outrider.models.reduction import Logits
from outrider.sched.messages import Capabilities, StateUse
from outrider.sched.model_card import ModelCard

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


def trial_span(tokens: list[int], first_slot: int, blocks: Sequence[int]) -> Span:
    """It wants all its logits, and keeps any recurrent state in the slot with its first block's number."""
    state = StateUse(blocks[0] if first_slot else None, first_slot, blocks[0], first_slot + len(tokens))
    return Span(tokens, first_slot, blocks, range(len(tokens)), state=state)

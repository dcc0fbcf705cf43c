"""What the scorer and the drafters ask of a loaded model, and the checks that every kind of runner makes."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from outrider.model_info import ModelInfo
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.memory import CACHE_SHARE, count_blocks
from outrider.models.reference import find_difference
from outrider.protocol.messages import Capabilities, StateUpdate
from outrider.sampling.sample import Logits

_TRIAL_TOKENS = 8  # of each of two texts; no block is smaller
_DECODED_TOKENS = 3


class Runner(ABC):
    model_info: ModelInfo
    capabilities: Capabilities
    max_num_tokens: int
    num_blocks: int
    max_idle_blocks = num_states = max_idle_states = 0
    _cache_share = CACHE_SHARE

    @abstractmethod
    def forward(self, seqs: list[SequenceInput]) -> Logits:
        """Float32 logits for the wanted rows, valid until the next pass."""

    @abstractmethod
    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies cache slots in order, each from one address to another."""

    @abstractmethod
    def measure_passes(self) -> dict[int, float]:
        """Seconds by number of rows. It overwrites the first cache blocks, so call it before any request."""

    def read_hidden_states(self, addresses: Sequence[int]) -> Tensor:
        """What the spec's taps left at these cache slots: bfloat16 [slots, taps * hidden size], on the host."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Ends any processes that it started, and gives back any devices that it claimed."""

    def _size_cache(self, spec: ModelSpec, block_bytes: int, free_bytes: int) -> int:
        sizes = self.capabilities.block_size, self.model_info.max_model_len, self.max_idle_blocks
        return count_blocks(spec, block_bytes, free_bytes, self._cache_share, *sizes)

    def _trial_texts(self) -> list[list[int]]:
        length = min(_TRIAL_TOKENS, self.max_num_tokens // 2, self.model_info.max_model_len)
        return np.random.default_rng(0).integers(self.model_info.vocab_size, size=(2, length)).tolist()

    def _find_fault(self, expected: np.ndarray, precision: str) -> str | None:
        """A token-mixing layer that we missed would leak one request into another, so try two together."""
        texts = self._trial_texts()
        packed = np.array(self.forward([trial_seq(text, 0, [block]) for block, text in enumerate(texts)]))
        text = texts[1]
        starts = [0, *range(max(1, len(text) - _DECODED_TOKENS), len(text)), len(text)]
        seqs = [trial_seq(text[first:end], first, [0]) for first, end in itertools.pairwise(starts)]
        stepwise = np.concatenate([np.array(self.forward([seq])) for seq in seqs])
        if self.capabilities.is_invariant and not np.array_equal(packed[len(text) :], stepwise, equal_nan=True):
            return "a request's logits depend on the rest of its batch"
        return find_difference(packed, expected, precision)


def trial_seq(tokens: list[int], first_slot: int, blocks: Sequence[int]) -> SequenceInput:
    """It wants all its logits, and keeps any recurrent state in the slot with its first block's number."""
    state = StateUpdate(blocks[0] if first_slot else None, first_slot, blocks[0], first_slot + len(tokens))
    return SequenceInput(tokens, first_slot, blocks, range(len(tokens)), state=state)

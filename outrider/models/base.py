"""What the scorer and the drafters ask of a loaded model, and what all kinds of runner share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from outrider.errors import ConfigError
from outrider.model_info import ModelInfo
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.loading import gb
from outrider.models.reference import find_difference
from outrider.pass_costs import measure_passes
from outrider.protocol.messages import Capabilities, StateUpdate
from outrider.sampling.sample import DeviceLogits, Logits

_MIN_BLOCKS = 2
_TRIAL_TOKENS = 8  # of each of two texts; no block is smaller
_DECODED_TOKENS = 3


class Runner(ABC):
    model_info: ModelInfo
    capabilities: Capabilities
    max_num_tokens: int
    num_blocks = max_idle_blocks = num_states = max_idle_states = 0
    _cache_share = 0.5  # of the memory left after the weights

    @property
    def max_model_len(self) -> int:
        return self.model_info.max_model_len

    @property
    def max_slots(self) -> int:
        """Of one request: its context, and a tree of draft tokens."""
        return self.max_model_len + self.max_num_tokens

    @abstractmethod
    def forward(self, seqs: list[SequenceInput]) -> Logits:
        """Float32 logits for each sequence's `logits_indices`, valid until the next forward pass."""

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies KV cache slots in order, each from one address to another. Only an accepted tree path needs it."""
        assert not moves

    def measure_passes(self) -> dict[int, float]:
        """Seconds by number of tokens. It overwrites the first KV cache blocks, so call it before any request."""

        def run(num_tokens: int) -> None:
            logits = self.forward([trial_seq([0] * num_tokens, 0, range(_MIN_BLOCKS))])
            if isinstance(logits, DeviceLogits):
                logits.wait()

        room = _MIN_BLOCKS * self.capabilities.block_size
        return measure_passes(run, min(self.max_num_tokens, self.max_model_len, room))

    def read_hidden_states(self, addresses: Sequence[int]) -> Tensor:
        """At these KV cache slots: bfloat16 [slots, aux layers * hidden size], on the host."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Ends any processes that it started, and gives back any devices that it claimed."""

    def _size_cache(self, spec: ModelSpec, block_bytes: int, free_bytes: int) -> None:
        """Sets `num_blocks` and `max_idle_blocks`."""
        budget = spec.kv_cache_memory_bytes or int(self._cache_share * free_bytes)
        if budget > free_bytes:
            raise ConfigError(f"too little memory: kv_cache_memory_bytes is {gb(budget)}, and {gb(free_bytes)} is free")
        context, block_size = self.max_model_len, self.capabilities.block_size
        per_request = max(_MIN_BLOCKS, -(-context // block_size))
        if budget < (per_request if spec.cache_must_hold_context else _MIN_BLOCKS) * block_bytes:
            raise ConfigError(
                f"too little memory: one request of {context} tokens needs {gb(per_request * block_bytes)} of cache, "
                f"and there is {gb(budget)}, enough for {budget // block_bytes * block_size} tokens. "
                "Lower max_model_len or raise kv_cache_memory_bytes"
            )
        self.max_idle_blocks = spec.prefix_cache_bytes // block_bytes
        self.num_blocks = min(budget // block_bytes, (per_request + 1) * spec.max_num_seqs + self.max_idle_blocks)

    def _trial_texts(self) -> list[list[int]]:
        length = min(_TRIAL_TOKENS, self.max_num_tokens // 2, self.max_model_len)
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
    """Asks for all logits. Any recurrent state goes to the slot with the number of its first block."""
    source = blocks[0] if first_slot else None
    state = StateUpdate(source, position=first_slot, slot=blocks[0], verified=first_slot + len(tokens))
    return SequenceInput(tokens, first_slot, blocks, range(len(tokens)), state=state)

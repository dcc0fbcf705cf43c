"""A learned drafter's network, as every device and the trainer see it, and what runs one on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from outrider.models.backend import AttentionSpec, Backend, batch_tensors, device_of, logits_handover
from outrider.models.batch import FlatBatch, SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.memory import CACHE_SHARE, MIN_BLOCKS, count_blocks
from outrider.models.swapping import swap_modules
from outrider.pass_costs import measure_passes
from outrider.sampling.sample import MISSING_LOGIT, DeviceLogits, Logits

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # as `PagedCache.attend`


class DraftHead(nn.Module, ABC):
    """Turns the target's features at a position, and the token after it, into a state that guesses the next token.

    That state and the guess make the next state, and so on. Depths that share their weights are one stage.
    """

    max_depth: int
    num_stages: int
    feature_width: int
    state_width: int
    context: int
    attention: tuple[AttentionSpec, ...] = ()  # without any, only the last position's features matter
    columns: Tensor | None  # for each token, its output, or one past the last; None if all have their own

    @abstractmethod
    def advance(self, inputs: Tensor, tokens: Tensor, positions: Tensor, stage: int, attend: Attend) -> Tensor:
        """`inputs` is [rows, width]: features at stage 0, and later the parents' states."""

    @abstractmethod
    def predict(self, states: Tensor, stage: int) -> Tensor:
        """The input of the output layer."""

    @abstractmethod
    def output(self, stage: int) -> nn.Module: ...

    def stage_of(self, depth: int) -> int:
        return min(depth, self.num_stages - 1)

    def input_width(self, stage: int) -> int:
        return self.state_width if stage else self.feature_width

    def logits(self, states: Tensor, stage: int) -> Tensor:
        """By the target's token ids, which a request's noise, bias and grammar refer to."""
        logits = self.output(stage)(self.predict(states, stage)).float()
        if self.columns is None:
            return logits
        return nn.functional.pad(logits, (0, 1), value=MISSING_LOGIT).index_select(1, self.columns)


class HeadRunner(ABC):
    block_size: int
    num_blocks = max_idle_blocks = 0

    def __init__(self, spec: ModelSpec, head: DraftHead) -> None:
        self.head = head
        self.max_num_tokens = spec.max_num_batched_tokens
        self.max_slots = head.context + self.max_num_tokens

    @abstractmethod
    def run(self, seqs: list[SequenceInput], inputs: Tensor, stage: int) -> tuple[Tensor, Logits]:
        """The states and logits of the wanted rows. `inputs` are features on the host, or states that it gave."""

    def measure_passes(self) -> dict[int, float]:
        def run(num_rows: int) -> None:
            seq = SequenceInput([0] * num_rows, 0, range(MIN_BLOCKS), range(num_rows))
            _, logits = self.run([seq], torch.ones(num_rows, self.head.feature_width), 0)
            if isinstance(logits, DeviceLogits):
                logits.wait()

        return measure_passes(run, min(self.max_num_tokens, self.head.context, MIN_BLOCKS * self.block_size))

    def _size_cache(self, spec: ModelSpec, block_bytes: int, free_bytes: int) -> None:
        self.max_idle_blocks = spec.prefix_cache_bytes // block_bytes
        sizes = self.block_size, self.head.context, self.max_idle_blocks
        self.num_blocks = count_blocks(spec, block_bytes, free_bytes, CACHE_SHARE, *sizes)


class BackendHeadRunner(HeadRunner):
    def __init__(self, spec: ModelSpec, head: DraftHead, backend: Backend) -> None:
        super().__init__(spec, head)
        self.block_size = backend.capabilities.block_size
        self._device = device_of(backend)
        self._hand_over = logits_handover(backend)
        swap_modules(head, backend, head.context)
        head.float().to(self._device)
        if head.attention:
            self._size_cache(spec, backend.block_bytes(head.attention), backend.free_bytes())
        self._cache = backend.new_cache(head.attention, max(1, self.num_blocks), self.max_slots)

    @torch.inference_mode()
    def run(self, seqs: list[SequenceInput], inputs: Tensor, stage: int) -> tuple[Tensor, Logits]:
        batch = FlatBatch(seqs)
        tokens, positions, logits_indices = batch_tensors(batch, self._device)
        if self.head.attention:
            self._cache.begin(batch)
        inputs = inputs.to(self._device).float()
        states = self.head.advance(inputs, tokens, positions, stage, self._cache.attend)[logits_indices]
        return states, self._hand_over(self.head.logits(states, stage))

"""A draft head's network, as every device and the trainer see it, and what runs one on a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from outrider.models.backend import AttentionSpec, Backend, batch_tensors, device_of, logits_handover
from outrider.models.base import Runner
from outrider.models.batch import FlatBatch, SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.swapping import swap_modules
from outrider.sampling.sample import MISSING_LOGIT, Logits

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # as `PagedCache.attend`


def of_stage(modules: nn.ModuleList, stage: int) -> nn.Module:
    """The last module also serves all later stages."""
    return modules[min(stage, len(modules) - 1)]


class DraftHead(nn.Module, ABC):
    """Turns the target's hidden states at a position, and the token after it, into a state that predicts the next.

    That state and the draft token make the next state, and so on. Depths that share their weights are one stage.
    """

    max_depth: int
    num_stages: int
    aux_width: int
    state_width: int
    context: int
    attention: tuple[AttentionSpec, ...] = ()  # without any, only the last position's hidden states matter
    lm_heads: nn.ModuleList  # see `of_stage`
    columns: Tensor | None  # for each token, its LM head row, or one past the last; None if each has its own

    @abstractmethod
    def advance(self, inputs: Tensor, tokens: Tensor, positions: Tensor, stage: int, attend: Attend) -> Tensor:
        """`inputs` is [tokens, width]: the target's hidden states at stage 0, and later the parents' states."""

    def predict(self, states: Tensor, stage: int) -> Tensor:
        """The input of the LM head."""
        return states

    def stage_of(self, depth: int) -> int:
        return min(depth, self.num_stages - 1)

    def input_width(self, stage: int) -> int:
        return self.state_width if stage else self.aux_width

    def logits(self, states: Tensor, stage: int) -> Tensor:
        """By the target's token ids, which a request's noise, bias and grammar refer to."""
        logits = of_stage(self.lm_heads, stage)(self.predict(states, stage)).float()
        if self.columns is None:
            return logits
        return nn.functional.pad(logits, (0, 1), value=MISSING_LOGIT).index_select(1, self.columns)


class HeadRunner(Runner):
    """Runs a draft head: a model that takes hidden states beside its tokens, and gives states beside its logits."""

    def __init__(self, spec: ModelSpec, head: DraftHead) -> None:
        self.head, self.max_num_tokens = head, spec.max_num_batched_tokens

    @property
    def max_model_len(self) -> int:
        return self.head.context

    @abstractmethod
    def run(self, seqs: list[SequenceInput], inputs: Tensor, stage: int) -> tuple[Tensor, Logits]:
        """States and logits at `logits_indices`. `inputs` are the target's hidden states, or states from `run`."""

    def forward(self, seqs: list[SequenceInput]) -> Logits:
        """With made-up hidden states, for timing."""
        num_tokens = sum(len(seq.tokens) for seq in seqs)
        return self.run(seqs, torch.ones(num_tokens, self.head.input_width(0)), 0)[1]


class BackendHeadRunner(HeadRunner):
    def __init__(self, spec: ModelSpec, head: DraftHead, backend: Backend) -> None:
        super().__init__(spec, head)
        self.capabilities = backend.capabilities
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

"""A draft head on a Gaudi card: a program for each stage, and every shape built at the start."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from outrider.devices.buckets import Piece, Shape
from outrider.devices.hpu.bridge import Bridge
from outrider.devices.hpu.inputs import pass_inputs
from outrider.devices.hpu.model import Paging, allocate_kv_cache, count_kv_values, paged_attention
from outrider.devices.hpu.programs import Programs
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.draft_head import DraftHead, HeadRunner
from outrider.models.hidden_states import STORED


class _Advance(nn.Module):
    def __init__(self, head: DraftHead, stage: int, caches: nn.ModuleList) -> None:
        super().__init__()
        self.head, self.stage, self.caches = head, stage, caches
        self.dtype = next(head.parameters()).dtype

    def forward(self, inputs: Tensor, tokens: Tensor, positions: Tensor, *pages: Tensor) -> Tensor:
        """`inputs` is [batch * tokens, width]. See `PassInputs` for the rest."""

        def attend(layer: int, *flat: Tensor) -> Tensor:
            query, key, value = (each.unflatten(0, tokens.shape).transpose(1, 2) for each in flat)
            scale, paging = self.head.attention[layer].scale, Paging(positions, *pages)
            attended, _ = paged_attention(self.caches[layer], query, key, value, outrider_paging=paging, scaling=scale)
            return attended.flatten(0, 1)

        states = self.head.advance(inputs.to(self.dtype), tokens.flatten(), positions.flatten(), self.stage, attend)
        return states.float().clone()  # a head may pass its input on, and a graph needs an output of its own


class _Logits(nn.Module):
    def __init__(self, head: DraftHead, stage: int) -> None:
        super().__init__()
        self.head, self.stage = head, stage
        self.dtype = next(head.parameters()).dtype

    def forward(self, states: Tensor) -> Tensor:
        return self.head.logits(states.to(self.dtype), self.stage)


class HpuHeadRunner(HeadRunner):
    """States pass through the host, where choosing the parents of tree nodes builds no new shape."""

    @torch.no_grad()
    def __init__(self, spec: ModelSpec, head: DraftHead, bridge: Bridge) -> None:
        super().__init__(spec, head)
        self._programs = Programs(spec, bridge, self.max_slots, row_factor=4)
        dtype = torch.float32 if next(head.parameters()).dtype == torch.float32 else STORED
        bridge.place(head.to(dtype))
        self.capabilities = self._programs.capabilities(str(dtype).removeprefix("torch."))
        block_size, caches = self.capabilities.block_size, nn.ModuleList(nn.Module() for _ in head.attention)
        if block_bytes := block_size * count_kv_values(head.attention) * dtype.itemsize:
            self._size_cache(spec, block_bytes, bridge.free_bytes())
        for cache, layer in zip(caches, head.attention, strict=True):
            allocate_kv_cache(cache, layer, (self.num_blocks + 1) * block_size, like=next(head.parameters()))
        stages = range(head.num_stages)
        self._advances = [bridge.prepare(_Advance(head, stage, caches)) for stage in stages]
        self._logits = [bridge.prepare(_Logits(head, stage)) for stage in stages]
        for stage in stages:
            run_shape = functools.partial(self._advance_padded, stage, {}) if head.attention else None
            self._programs.warm_up(run_shape, functools.partial(self._warm_up_rows, stage))

    @torch.no_grad()
    def run(self, seqs: list[SequenceInput], inputs: Tensor, stage: int) -> tuple[Tensor, np.ndarray]:
        if self.head.attention:
            states = torch.zeros(sum(len(seq.logits_indices) for seq in seqs), self.head.state_width)
            inputs_of = dict(zip(map(id, seqs), inputs.split([len(seq.tokens) for seq in seqs]), strict=True))
            for shape, pieces in self._programs.buckets.passes(seqs):
                for piece, padded in zip(pieces, self._advance_padded(stage, inputs_of, shape, pieces), strict=False):
                    for index, row in piece.logits_indices():
                        states[row] = padded[index]
        else:  # every token needs logits, and none depends on another
            tokens = np.array([token for seq in seqs for token in seq.tokens], np.int32)
            states = self._programs.run_rows(self._advances[stage], inputs.float().numpy(), tokens, 0 * tokens)
        return states, self._programs.run_rows(self._logits[stage], states.numpy()).numpy()

    def _advance_padded(
        self, stage: int, inputs_of: dict[int, Tensor], shape: Shape, pieces: Sequence[Piece] = ()
    ) -> Tensor:
        """[batch, tokens, width]. `inputs_of` is by the id of a sequence."""
        inputs = torch.zeros(shape.batch, shape.tokens, self.head.input_width(stage))
        for line, piece in zip(inputs, pieces, strict=False):
            line[: len(piece.indices)] = inputs_of[id(piece.seq)][piece.indices.start : piece.indices.stop]
        block_size = self.capabilities.block_size
        tokens, positions, addresses, _, *rest = pass_inputs(shape, pieces, block_size, self.num_blocks, spare_row=0)
        arrays = (inputs.flatten(0, 1).numpy(), tokens, positions, addresses, *rest)
        return self._programs.run(self._advances[stage], *arrays).cpu().unflatten(0, tokens.shape)

    def _warm_up_rows(self, stage: int, count: int) -> None:
        if self.head.attention:
            self._programs.run_rows(self._logits[stage], np.zeros((count, self.head.state_width), np.float32))
        else:
            seq = SequenceInput([0] * count, 0, (), range(count))
            self.run([seq], torch.zeros(count, self.head.input_width(stage)), stage)

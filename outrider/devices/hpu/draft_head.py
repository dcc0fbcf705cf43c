"""A learned drafter on a Gaudi card: a program for each stage, and every shape built at the start."""

import numpy as np
import torch
from torch import Tensor, nn

from outrider.devices.buckets import Buckets, Piece, Shape, ladder, next_rung, padded
from outrider.devices.hpu.bridge import Bridge
from outrider.devices.hpu.inputs import pass_inputs
from outrider.devices.hpu.model import Paging, paged_attention
from outrider.devices.hpu.options import HpuOptions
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
        """`inputs` is [batch * rows, width]. See `PassInputs` for the rest."""

        def attend(layer: int, *flat: Tensor) -> Tensor:
            query, key, value = (each.unflatten(0, tokens.shape).transpose(1, 2) for each in flat)
            spec, paging = self.head.attention[layer], Paging(positions, *pages)
            return paged_attention(self.caches[layer], query, key, value, paging, spec.scale, spec.window).flatten(0, 1)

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
    """States pass through the host, where choosing the parents of a tree's rows builds no new shape."""

    @torch.no_grad()
    def __init__(self, spec: ModelSpec, head: DraftHead, bridge: Bridge) -> None:
        super().__init__(spec, head)
        options, self._bridge = HpuOptions.of(spec), bridge
        self.block_size = options.block_size
        self._sizes = ladder(1, self.max_num_tokens, 4)
        self._buckets = Buckets(options.shapes(spec.max_num_seqs, self.max_num_tokens, self.max_slots))
        is_float32 = next(head.parameters()).dtype == torch.float32
        bridge.place(head.to(torch.float32 if is_float32 else STORED))
        caches, stages = self._allocate(spec), range(head.num_stages)
        self._advances = [bridge.prepare(_Advance(head, stage, caches)) for stage in stages]
        self._logits = [bridge.prepare(_Logits(head, stage)) for stage in stages]
        with bridge.warming_up():
            for stage in stages:
                for shape in self._buckets.shapes if head.attention else ():
                    self._advance_padded(shape, [], {}, stage)
                for size in self._sizes:
                    if not head.attention:
                        self._advance_rows([0] * size, torch.zeros(size, head.input_width(stage)), stage)
                    self._logits_of(torch.zeros(size, head.state_width), stage)

    @torch.no_grad()
    def run(self, seqs: list[SequenceInput], inputs: Tensor, stage: int) -> tuple[Tensor, np.ndarray]:
        if self.head.attention:
            states = torch.zeros(sum(len(seq.logits_indices) for seq in seqs), self.head.state_width)
            inputs_of = dict(zip(map(id, seqs), inputs.split([len(seq.tokens) for seq in seqs]), strict=True))
            for shape, pieces in self._buckets.passes(seqs):
                for piece, rows in zip(pieces, self._advance_padded(shape, pieces, inputs_of, stage), strict=False):
                    for row, place in piece.logits_indices():
                        states[place] = rows[row]
        else:  # every row is wanted, and stands alone
            states = self._advance_rows([token for seq in seqs for token in seq.tokens], inputs, stage)
        return states, self._logits_of(states, stage)

    def _allocate(self, spec: ModelSpec) -> nn.ModuleList:
        weight, caches = next(self.head.parameters()), nn.ModuleList()
        if slot_values := sum(2 * layer.num_kv_heads * layer.head_size for layer in self.head.attention):
            self._size_cache(spec, self.block_size * slot_values * weight.itemsize, self._bridge.free_bytes())
        for layer in self.head.attention:
            caches.append(nn.Module())
            for name in ("cached_keys", "cached_values"):
                size = (self.num_blocks + 1) * self.block_size, layer.num_kv_heads, layer.head_size
                caches[-1].register_buffer(name, weight.new_zeros(size))
        return caches

    def _advance_padded(self, shape: Shape, pieces: list[Piece], inputs_of: dict[int, Tensor], stage: int) -> Tensor:
        """[batch, rows, width]. `inputs_of` is by the id of a span."""
        inputs = torch.zeros(shape.batch, shape.rows, self.head.input_width(stage))
        for line, piece in zip(inputs, pieces, strict=False):
            line[: len(piece.rows)] = inputs_of[id(piece.seq)][piece.rows.start : piece.rows.stop]
        tokens, positions, addresses, _, *rest = pass_inputs(shape, pieces, self.block_size, self.num_blocks, 0)
        arrays = (inputs.flatten(0, 1).numpy(), tokens, positions, addresses, *rest)
        return self._advances[stage](*map(self._bridge.upload, arrays)).cpu().unflatten(0, tokens.shape)

    def _advance_rows(self, tokens: list[int], inputs: Tensor, stage: int) -> Tensor:
        rows = self._padded_rows(inputs)
        line = padded([tokens], (1, len(rows)), 0, np.int32)
        return self._advances[stage](*map(self._bridge.upload, (rows, line, np.zeros_like(line)))).cpu()[: len(tokens)]

    def _logits_of(self, states: Tensor, stage: int) -> np.ndarray:
        return self._logits[stage](self._bridge.upload(self._padded_rows(states))).cpu().numpy()[: len(states)]

    def _padded_rows(self, rows: Tensor) -> np.ndarray:
        size = next_rung(self._sizes, len(rows))
        return np.pad(rows.float().numpy(), ((0, size - len(rows)), (0, 0)))

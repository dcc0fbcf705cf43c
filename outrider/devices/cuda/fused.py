"""A whole forward pass in ten kernels a layer, which a CUDA graph replays."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider.devices.cuda.cache import CudaCache
from outrider.devices.cuda.graphs import CudaGraphs
from outrider.devices.cuda.kernels.rowwise import activate
from outrider.devices.cuda.layers import Activation, Linear, Norm, as_rows
from outrider.devices.cuda.logits import CudaLogits
from outrider.devices.cuda.states import CudaStates
from outrider.devices.cuda.tables import Table
from outrider.models.batch import FlatBatch
from outrider.models.hidden_states import FINAL
from outrider.models.layout import DecoderLayout


def can_fuse(layout: DecoderLayout) -> bool:
    """Not if a Hugging Face norm or activation had no replacement."""
    return all(isinstance(part, Norm | Activation) for part in layout.rowwise_parts())


class FusedPass:
    def __init__(
        self, layout: DecoderLayout, cache: CudaCache, max_num_tokens: int, states: CudaStates | None, use_graphs: bool
    ) -> None:
        self._layout: Any = layout  # its modules are this backend's
        self._cache = cache
        self._states = states
        self._max_num_tokens = max_num_tokens
        self._dtype: Any = layout.lm_head.input_dtype
        self._inputs = Table(cache.table.words.device)  # tokens, positions and logits indices, side by side
        self._tables = [self._inputs, cache.table, *([states.table] if states else [])]
        layers: Any = layout.layers
        self._qkv = [None if layer.mixer else Linear.joined(layer.qkv) for layer in layers]
        self._up = [Linear.joined(layer.up) if layer.up else None for layer in layers]
        self._rotations = layout.rotations and (as_rows(layout.rotations[0]), as_rows(layout.rotations[1]))
        self._graphs: CudaGraphs | None = None
        self._captured: list[Tensor] = []
        self._inputs.write(np.zeros(3 * max_num_tokens))
        if use_graphs:
            self._capture()

    @torch.inference_mode()
    def __call__(self, batch: FlatBatch) -> CudaLogits:
        self._begin(batch)
        if any(table.words is not words for table, words in zip(self._tables, self._captured, strict=False)):
            self._capture()
            self._begin(batch)
        hidden = self._graphs.replay(len(batch.tokens)) if self._graphs else None
        if hidden is None:
            hidden = self._decode(len(batch.tokens))
        # The LM head is launched while the card is busy, so it needs no graph and no padding.
        logits = self._layout.lm_head(hidden.index_select(0, self._column(2, len(batch.logits_indices))))
        if self._layout.logit_scale != 1:
            logits *= self._layout.logit_scale
        return CudaLogits(logits)

    @torch.inference_mode()
    def _capture(self) -> None:
        self._begin(FlatBatch([]))
        self._graphs = None  # frees their memory first
        self._decode(self._max_num_tokens)  # compiles the kernels for long batches, which have no graph
        self._graphs = CudaGraphs(self._decode, self._max_num_tokens)
        self._captured = [table.words for table in self._tables]

    def _begin(self, batch: FlatBatch) -> None:
        """Padding keeps an earlier token id, stores nothing and affects no other token."""
        inputs = np.zeros((len(batch.tokens), 3), np.int32)
        inputs[:, 0], inputs[:, 1], inputs[: len(batch.logits_indices), 2] = (
            batch.tokens,
            batch.positions,
            batch.logits_indices,
        )
        self._inputs.write(inputs.ravel())
        self._cache.begin(batch)
        if self._states:
            self._states.begin(batch)

    def _column(self, index: int, num_tokens: int) -> Tensor:
        return self._inputs.words[index : 3 * num_tokens : 3]

    def _decode(self, num_tokens: int) -> Tensor:
        """Up to the final norm. Each norm first adds the branch before it to the residual."""
        layout, dtype, scale = self._layout, self._dtype, self._layout.branch_scale
        branch = as_rows(layout.embed(self._column(0, num_tokens), self._column(1, num_tokens)))[:, None]
        residual, attention_layers = None, itertools.count()
        for index, (layer, qkv, up) in enumerate(zip(layout.layers, self._qkv, self._up, strict=True)):
            hidden, residual = layer.attention_norm.of_sum(branch, dtype, residual, scale)
            if layout.aux_buffer:
                layout.aux_buffer.keep(index, residual)
            if qkv:
                norms = layer.query_norm and (layer.query_norm, layer.key_norm)
                mixed = self._cache.attend_parts(
                    next(attention_layers), qkv.parts(hidden), dtype, norms, self._rotations
                )
            else:
                assert self._states
                layer.mixer.scans.run = self._states.scan
                mixed = layer.mixer.mix(hidden)
            branch = layer.attention_out.parts(mixed)
            if up:
                hidden, residual = layer.mlp_norm.of_sum(branch, dtype, residual, scale)
                is_gated = up.out_features > layer.down.in_features
                branch = layer.down.parts(activate(up.parts(hidden), layer.activation.name, dtype, is_gated))
        hidden, residual = layout.final_norm.of_sum(branch, dtype, residual, scale)
        if layout.aux_buffer:
            layout.aux_buffer.keep(len(layout.layers), residual)
            layout.aux_buffer.keep(FINAL, hidden)
        return hidden

"""The unfused forward pass: an HF decoder on a flat batch, with the backend's modules and attention."""

import contextlib
import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from outrider.errors import ConfigError
from outrider.models.attention import IMPLEMENTATION, Attend, Windows, trace_attention
from outrider.models.backend import AttentionSpec, Backend, PagedCache, batch_tensors, device_of, logits_handover
from outrider.models.batch import FlatBatch
from outrider.models.hidden_states import FINAL, HiddenStateBuffer, watch_layers
from outrider.models.layout import DecoderLayout, find_layout
from outrider.models.mixers import Scan, Scans, swap_mixers
from outrider.models.recurrence import StateCache
from outrider.models.rerouting import Rerouting
from outrider.models.swapping import swap_modules
from outrider.models.traits import ATTENTION_LAYERS, ModelTraits, scale_and_cap
from outrider.sampling.sample import Logits


class HFModel:
    def __init__(
        self, model: Any, backend: Backend, context: int, windows: Windows, aux_buffer: HiddenStateBuffer | None
    ) -> None:
        self._aux_buffer = aux_buffer
        self._decoder = model.get_decoder()
        model.config.get_text_config()._attn_implementation = IMPLEMENTATION
        traits = ModelTraits(model.config)
        self._logit_scale, self._logit_softcap = traits.logit_scale, traits.logit_softcap
        self._device = device_of(backend)
        self._hand_over = logits_handover(backend)
        self._scans = Scans()
        swap_mixers(self._decoder, backend, self._scans)
        self.recurrences = self._scans.recurrences
        if not self.recurrences:
            traits.check_layer_types(ATTENTION_LAYERS)
        lm_head = model.get_output_embeddings()
        self._lm_head = backend.linear(lm_head.weight, lm_head.bias)
        embedding = model.get_input_embeddings()
        is_tied = embedding.weight is lm_head.weight
        model.set_output_embeddings(self._lm_head)
        swap_modules(self._decoder, backend, context)
        if is_tied and (rows := backend.weight_rows(self._lm_head)):  # so that the table is held once
            embedding.table = rows
        self._decoder.float().to(self._device)  # and not a multimodal model's other parts, which never run
        for tensor in itertools.chain(self._decoder.parameters(), self._decoder.buffers()):
            if tensor.is_cpu:  # it may still map the checkpoint's file, and would follow a change to it
                tensor.data = tensor.data.clone()
        if aux_buffer:
            watch_layers(self._decoder, aux_buffer.layer_ids, lambda id_, hidden: aux_buffer.keep(id_, hidden[0]))
        self._tanh = backend.activation("tanh")
        self._rerouting: Any = Rerouting(backend)
        self.attention_layers = self._trace(windows)
        if not self._rerouting.was_needed:
            self._rerouting = contextlib.nullcontext()

    def layout(self) -> DecoderLayout | None:
        layout = find_layout(self._decoder, self._lm_head)
        return layout and dataclasses.replace(layout, aux_buffer=self._aux_buffer)

    @torch.inference_mode()
    def forward(self, batch: FlatBatch, cache: PagedCache, states: StateCache | None = None) -> Logits:
        tokens, positions, logits_indices = batch_tensors(batch, self._device)
        cache.begin(batch)
        if states:
            states.begin(batch)
        layers = iter(range(len(self.attention_layers)))

        def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
            return cache.attend(next(layers), *(tensor[0].transpose(0, 1) for tensor in (query, key, value)))[None]

        logits = self._lm_head(self._decode(tokens, positions, attend, states.scan if states else None)[logits_indices])
        return self._hand_over(scale_and_cap(logits, self._logit_scale, self._logit_softcap, self._tanh))

    def _decode(self, tokens: Tensor, positions: Tensor, attend: Attend, scan: Scan | None) -> Tensor:
        self._scans.run = scan
        with self._rerouting:
            outputs = self._decoder(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, outrider_attend=attend
            )
        if self._aux_buffer:
            self._aux_buffer.keep(FINAL, outputs.last_hidden_state[0])
        return outputs.last_hidden_state[0]

    @torch.inference_mode()
    def _trace(self, windows: Windows) -> list[AttentionSpec]:
        def skip_scan(index: int, inputs: Tensor) -> Tensor:
            return inputs.new_zeros(len(inputs), self.recurrences[index].num_channels)

        positions = torch.arange(2, device=self._device)

        def decode(attend: Attend) -> None:
            self._decode(torch.zeros_like(positions), positions, attend, skip_scan)

        if not trace_attention(decode, windows) and not self.recurrences:
            raise ConfigError("it has recurrent layers of an unknown kind")
        self._rerouting.refuses_unknown = True  # only now, since the first pass also fills the rotary tables
        layers = trace_attention(decode, windows)
        self._rerouting.refuses_unknown = False
        return [spec for _, spec in layers]

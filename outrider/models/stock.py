"""The general route: a stock decoder on a flat batch, with the backend's modules and attention."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from outrider.errors import ConfigError
from outrider.models import layer_types
from outrider.models.backend import AttentionSpec, Backend, PagedCache, batch_tensors, device_of, logits_handover
from outrider.models.batch import FlatBatch
from outrider.models.features import FINAL, Taps, watching
from outrider.models.layout import DecoderLayout, find_layout, logit_scale
from outrider.models.mixers import Scan, Scans, swap_mixers
from outrider.models.recurrence import StateCache
from outrider.models.reduction import Logits
from outrider.models.rerouting import Rerouting
from outrider.models.swapping import swap_modules

_Attend = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


def _attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, outrider_attend: _Attend, **options: Any
) -> tuple[Tensor, None]:
    """Transformers passes [1, heads, rows, head size] and wants [1, rows, heads, head size]."""
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return outrider_attend(queries, keys, values, options)[None], None


AttentionInterface.register("outrider", _attention)


class StockModel:
    def __init__(self, model: Any, backend: Backend, max_positions: int, taps: Taps | None = None) -> None:
        self._model = model
        self._taps = taps
        self._decoder = model.get_decoder()
        self._config = config = model.config.get_text_config()
        self._device = device_of(backend)
        self._hand_over = logits_handover(backend)
        self._scans = Scans()
        swap_mixers(self._decoder, backend, self._scans)
        self.recurrences = self._scans.recurrences
        known = layer_types.ATTENTION | layer_types.RECURRENT if self.recurrences else layer_types.ATTENTION
        if unknown := layer_types.named_in(config) - known:
            raise ConfigError(f"it has {' and '.join(sorted(unknown))} layers")
        head = model.get_output_embeddings()
        self._head = backend.linear(head.weight, head.bias)
        embedding = model.get_input_embeddings()
        is_tied = embedding.weight is head.weight
        model.set_output_embeddings(self._head)
        swap_modules(self._decoder, backend, max_positions)
        if is_tied and (rows := backend.weight_rows(self._head)):  # so that the table is held once
            embedding.table = rows
        self._decoder.float().to(self._device)  # and not a multimodal model's other parts, which never run
        self._tanh = backend.activation("tanh")
        self._rerouting: Any = Rerouting(backend)
        self.attention_layers = self._trace_attention()
        if not self._rerouting.was_needed:
            self._rerouting = contextlib.nullcontext()

    def layout(self) -> DecoderLayout | None:
        layout = find_layout(self._decoder, self._head)
        return layout and dataclasses.replace(layout, taps=self._taps)

    @torch.inference_mode()
    def forward(self, batch: FlatBatch, cache: PagedCache, states: StateCache | None = None) -> Logits:
        tokens, positions, wanted = batch_tensors(batch, self._device)
        cache.begin(batch)
        if states:
            states.begin(batch)
        layers = iter(range(len(self.attention_layers)))
        hidden = self._decode(
            tokens,
            positions,
            lambda queries, keys, values, _: cache.attend(next(layers), queries, keys, values),
            states.scan if states else None,
        )
        logits = self._head(hidden[wanted])
        if (scale := logit_scale(self._config)) != 1:
            logits *= scale
        if softcap := getattr(self._config, "final_logit_softcapping", None):
            logits = self._tanh(logits / softcap) * softcap
        return self._hand_over(logits)

    @torch.inference_mode()
    def reference(self, tokens: list[int]) -> np.ndarray:
        """One request through the model's own forward, masks and attention."""
        self._config._attn_implementation = "eager"
        self._scans.run = None
        outputs = self._model(input_ids=torch.tensor([tokens], device=self._device), use_cache=False)
        return outputs.logits[0].cpu().numpy()

    def _decode(self, tokens: Tensor, positions: Tensor, attend: _Attend, scan: Scan | None) -> Tensor:
        self._scans.run = scan
        if self._config._attn_implementation != "outrider":
            self._config._attn_implementation = "outrider"
        with self._rerouting, watching(self._decoder, self._taps.layers if self._taps else ()) as seen:
            outputs = self._decoder(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, outrider_attend=attend
            )
        if self._taps:
            for tap, hidden in (seen | {FINAL: outputs.last_hidden_state}).items():
                self._taps.keep(tap, hidden[0])
        return outputs.last_hidden_state[0]

    @torch.inference_mode()
    def _trace_attention(self) -> list[AttentionSpec]:
        """Learns each attention layer's shape and options from what the model passes to it."""
        layers: list[AttentionSpec] = []

        def record(queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            _, num_heads, head_size = queries.shape
            if values.shape != keys.shape:
                raise ConfigError("its attention has keys and values of different sizes")
            scale = options.get("scaling") or head_size**-0.5
            window = options.get("sliding_window", layer_types.sliding_window(self._config, len(layers)))
            layers.append(AttentionSpec(num_heads, keys.shape[1], head_size, scale, window, options.get("softcap")))
            return queries.new_zeros(queries.shape)

        def skip_scan(index: int, inputs: Tensor) -> Tensor:
            return inputs.new_zeros(len(inputs), self.recurrences[index].num_channels)

        positions = torch.arange(2, device=self._device)
        self._decode(torch.zeros_like(positions), positions, record, skip_scan)
        if not layers and not self.recurrences:
            raise ConfigError("it does not use transformers' attention interface")
        return layers

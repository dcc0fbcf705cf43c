"""An HF decoder as a few fixed-shape programs. They are ordinary torch, with 32-bit indices."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from outrider.errors import ConfigError
from outrider.models.attention import IMPLEMENTATION, Attend, Windows, trace_attention
from outrider.models.backend import AttentionSpec
from outrider.models.hidden_states import FINAL, STORED, watch_layers
from outrider.models.swapping import RotaryTable, is_rotary
from outrider.models.traits import ModelTraits, scale_and_cap

_ATTENTION = "outrider_hpu"


class Paging(NamedTuple):
    """See `PassInputs`."""

    positions: Tensor
    addresses: Tensor
    blocks: Tensor
    slot_positions: Tensor
    visible: Tensor


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_mask: Any,
    outrider_paging: Paging,
    scaling: float | None = None,
    softcap: float | None = None,
    **_options: Any,
) -> tuple[Tensor, None]:
    """Transformers passes [batch, heads, tokens, head size] and wants [batch, tokens, heads, head size].

    A layer's cache and window hang on its module, not on its number, so that all layers share one compiled graph.
    """
    paging, window = outrider_paging, module.outrider_window
    batch, num_heads, num_tokens, head_size = query.shape
    keys, values = _store_kv(module.cached_keys, key, paging), _store_kv(module.cached_values, value, paging)
    grouped = query.reshape(batch, key.shape[1], -1, head_size)  # so that no key is repeated for its query heads
    scores = (grouped @ keys.transpose(2, 3)).float() * (scaling or head_size**-0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    visible = paging.visible
    if window:
        visible = visible & (paging.positions.unsqueeze(2) - paging.slot_positions.unsqueeze(1) < window)
    # A finite floor, since a padding token sees nothing and must still not spread NaN through the spare block.
    scores = scores.view(batch, num_heads, num_tokens, -1).masked_fill(~visible.unsqueeze(1), torch.finfo().min)
    probs = scores.softmax(-1).to(query.dtype).view(*grouped.shape[:3], -1)
    return (probs @ values).view(query.shape).transpose(1, 2), None


def _store_kv(cache: Tensor, new: Tensor, paging: Paging) -> Tensor:
    """Stores the new keys or values, and gathers each request's context as [batch, heads, context, head size]."""
    cache.index_put_((paging.addresses.flatten(),), new.transpose(1, 2).flatten(0, 1).to(cache.dtype))
    batch, context = paging.slot_positions.shape
    pages = cache.view(-1, context // paging.blocks.shape[1], *cache.shape[1:])
    return pages.index_select(0, paging.blocks.flatten()).view(batch, context, *cache.shape[1:]).transpose(1, 2)


AttentionInterface.register(_ATTENTION, paged_attention)


def allocate_kv_cache(module: Any, spec: AttentionSpec, num_slots: int, like: Tensor) -> list[Tensor]:
    module.outrider_window = spec.window
    for name in ("cached_keys", "cached_values"):
        module.register_buffer(name, like.new_zeros(num_slots, spec.num_kv_heads, spec.head_size))
    return [module.get_buffer("cached_keys"), module.get_buffer("cached_values")]


def count_kv_values(layers: Iterable[AttentionSpec]) -> int:
    """Of one token."""
    return sum(2 * layer.num_kv_heads * layer.head_size for layer in layers)


class Decoder(nn.Module):
    """Runs a padded batch, and leaves each token's last hidden state in its row of `hidden`."""

    hidden: Tensor
    aux_states: Tensor  # by cache slot

    def __init__(self, model: Any, max_positions: int, windows: Windows, aux_layer_ids: Sequence[int]) -> None:
        super().__init__()
        self._windows = windows
        self._aux_layer_ids = aux_layer_ids
        self.hf_decoder = model.get_decoder()
        for parent in list(self.hf_decoder.modules()):
            for name, child in parent.named_children():
                if is_rotary(child):  # its tables are filled by the trace below, on the host
                    setattr(parent, name, RotaryTable(child, max_positions, torch.device("cpu"), model.dtype))
        self._seen: dict[int, Tensor] = {}
        watch_layers(self.hf_decoder, aux_layer_ids, lambda id_, hidden: self._seen.update({id_: hidden.clone()}))
        self.trace(torch.zeros(1, 1, dtype=torch.int32))

    @property
    def slot_values(self) -> int:
        """The numbers that the cache holds for one token."""
        return count_kv_values(self._layers.values()) + len(self._aux_layer_ids) * self._hidden_size

    def allocate(self, num_slots: int, num_outputs: int) -> list[Tensor]:
        """Makes the caches and `hidden` beside the weights, and returns the caches."""
        weight, caches = self.hf_decoder.get_input_embeddings().weight, []
        self.hidden = weight.new_zeros(num_outputs, self._hidden_size)
        for module, spec in self._layers.items():
            caches += allocate_kv_cache(module, spec, num_slots, like=weight)
        if self._aux_layer_ids:
            self.aux_states = weight.new_zeros(num_slots, len(self._aux_layer_ids) * self._hidden_size, dtype=STORED)
            caches.append(self.aux_states)
        return caches

    def forward(self, tokens: Tensor, positions: Tensor, addresses: Tensor, outputs: Tensor, *rest: Tensor) -> Tensor:
        hidden = self._decode(tokens, positions, outrider_paging=Paging(positions, addresses, *rest))
        seen = self._seen | {FINAL: hidden}
        self._seen.clear()
        self.hidden.index_put_((outputs.flatten(),), hidden.flatten(0, 1))
        if self._aux_layer_ids:
            aux_states = torch.cat([seen[layer_id] for layer_id in self._aux_layer_ids], dim=2)
            self.aux_states.index_put_((addresses.flatten(),), aux_states.flatten(0, 1).to(STORED))
        return hidden

    def _decode(self, tokens: Tensor, positions: Tensor, **attention: Any) -> Tensor:
        # Given the tokens, GPT-2 would search them for padding.
        embedded = self.hf_decoder.get_input_embeddings()(tokens)
        outputs = self.hf_decoder(inputs_embeds=embedded, position_ids=positions, use_cache=False, **attention)
        return outputs.last_hidden_state

    def trace(self, zero: Tensor) -> None:
        """Learns the attention layers from what the model passes to them. `zero` is [1, 1], beside the weights."""

        def decode(attend: Attend) -> None:
            self._hidden_size = self._decode(zero, zero, outrider_attend=attend).shape[-1]

        self.hf_decoder.config._attn_implementation = IMPLEMENTATION
        layers = trace_attention(decode, self._windows)
        self.hf_decoder.config._attn_implementation = _ATTENTION
        self._layers = dict(layers)
        if len(self._layers) < len(layers):
            raise ConfigError("it runs an attention layer more than once for each token")


class Output(nn.Module):
    """Float32 logits for some rows of `hidden`. It is a program of its own so that its sizes do not multiply shapes."""

    def __init__(self, lm_head: nn.Module, config: Any, hidden: Tensor) -> None:
        super().__init__()
        self.lm_head, self.hidden = lm_head, hidden
        traits = ModelTraits(config)
        self.scale, self.softcap = traits.logit_scale, traits.logit_softcap

    def forward(self, rows: Tensor) -> Tensor:
        return scale_and_cap(self.lm_head(self.hidden.index_select(0, rows)).float(), self.scale, self.softcap)


class Reader(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = table

    def forward(self, rows: Tensor) -> Tensor:
        return self.table.index_select(0, rows)


class Mover(nn.Module):
    """Copies cache slots, reading all of them before it writes any."""

    def __init__(self, caches: list[Tensor]) -> None:
        super().__init__()
        self.caches = caches

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        for cache in self.caches:
            moved = cache.index_select(0, sources)
            cache.index_put_((targets,), moved)
        return moved

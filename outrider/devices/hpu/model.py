"""A stock transformers decoder as a few fixed-shape programs. They are ordinary torch, with 32-bit indices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from outrider.errors import ConfigError
from outrider.models.attention import IMPLEMENTATION, Attend, trace_attention
from outrider.models.backend import AttentionSpec
from outrider.models.hidden_states import FINAL, STORED, watching
from outrider.models.layout import logit_scale, logit_softcap
from outrider.models.swapping import RotaryTable

_ATTENTION = "outrider_hpu"


class Paging(NamedTuple):
    """See `PassInputs`."""

    positions: Tensor
    addresses: Tensor
    blocks: Tensor
    slot_positions: Tensor
    visible: Tensor


def _attention(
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
    """Transformers passes [batch, heads, rows, head size] and wants [batch, rows, heads, head size].

    A layer's cache and window hang on its module, not on its number, so that all layers share one compiled graph.
    """
    return paged_attention(module, query, key, value, outrider_paging, scaling, module.outrider_window, softcap), None


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    paging: Paging,
    scaling: float | None,
    sliding_window: int | None,
    softcap: float | None = None,
) -> Tensor:
    batch, num_heads, num_rows, head_size = query.shape
    keys, values = _remember(module.cached_keys, key, paging), _remember(module.cached_values, value, paging)
    grouped = query.reshape(batch, key.shape[1], -1, head_size)  # so that no key is repeated for its query heads
    scores = (grouped @ keys.transpose(2, 3)).float() * (scaling or head_size**-0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    visible = paging.visible
    if sliding_window:
        visible = visible & (paging.positions.unsqueeze(2) - paging.slot_positions.unsqueeze(1) < sliding_window)
    # A finite floor, since a row of padding sees nothing and must still not spread NaN through the spare block.
    scores = scores.view(batch, num_heads, num_rows, -1).masked_fill(~visible.unsqueeze(1), torch.finfo().min)
    shares = scores.softmax(-1).to(query.dtype).view(*grouped.shape[:3], -1)
    return (shares @ values).view(query.shape).transpose(1, 2)


def _remember(cache: Tensor, new: Tensor, paging: Paging) -> Tensor:
    """Stores the new rows, and gathers each request's context as [batch, heads, context, head size]."""
    cache.index_put_((paging.addresses.flatten(),), new.transpose(1, 2).flatten(0, 1).to(cache.dtype))
    batch, context = paging.slot_positions.shape
    pages = cache.view(-1, context // paging.blocks.shape[1], *cache.shape[1:])
    return pages.index_select(0, paging.blocks.flatten()).view(batch, context, *cache.shape[1:]).transpose(1, 2)


AttentionInterface.register(_ATTENTION, _attention)


class _Rotations(nn.Module):
    """Tables in place of a stock rotary module, some kinds of which branch on the positions' values."""

    def __init__(self, stock: nn.Module, max_positions: int) -> None:
        super().__init__()
        self._compute = RotaryTable(stock, max_positions, torch.device("cpu")).table

    def forward(self, hidden: Tensor, position_ids: Tensor, *args: str, **kwargs: str) -> tuple[Tensor, ...]:
        layer_type = (*args, *kwargs.values())
        names = ["_".join((part, *layer_type)) for part in ("cosines", "sines")]
        if not hasattr(self, names[0]):  # in the first pass, which is on the host
            for name, table in zip(names, self._compute(*layer_type), strict=True):
                self.register_buffer(name, table.to(hidden.dtype))
        return tuple(nn.functional.embedding(position_ids, getattr(self, name)) for name in names)


class Decoder(nn.Module):
    """Runs a padded batch, and leaves each row's last hidden state in its place in `hidden`."""

    hidden: Tensor
    features: Tensor  # by cache slot

    def __init__(
        self, model: Any, max_positions: int, windows: Sequence[int | None], aux_layer_ids: Sequence[int]
    ) -> None:
        super().__init__()
        self._windows = windows
        self._taps = aux_layer_ids
        self.stock = model.get_decoder()
        for parent in list(self.stock.modules()):
            for name, child in parent.named_children():
                if type(child).__name__.endswith("RotaryEmbedding"):
                    setattr(parent, name, _Rotations(child, max_positions))
        self.trace(torch.zeros(1, 1, dtype=torch.int32))

    @property
    def slot_values(self) -> int:
        """The numbers that the cache holds for one token."""
        keys_and_values = sum(2 * num_heads * head_size for num_heads, head_size in self._key_shapes.values())
        return keys_and_values + len(self._taps) * self._hidden_size

    def allocate(self, num_slots: int, num_outputs: int) -> list[Tensor]:
        """Makes the caches and `hidden` beside the weights, and returns the caches."""
        weight, caches = self.stock.get_input_embeddings().weight, []
        self.hidden = weight.new_zeros(num_outputs, self._hidden_size)
        for module, key_shape in self._key_shapes.items():
            for name in ("cached_keys", "cached_values"):
                caches.append(weight.new_zeros(num_slots, *key_shape))
                module.register_buffer(name, caches[-1])
        if self._taps:
            self.features = weight.new_zeros(num_slots, len(self._taps) * self._hidden_size, dtype=STORED)
            caches.append(self.features)
        return caches

    def forward(self, tokens: Tensor, positions: Tensor, addresses: Tensor, outputs: Tensor, *rest: Tensor) -> Tensor:
        with watching(self.stock, self._taps) as seen:
            hidden = seen[FINAL] = self._decode(tokens, positions, outrider_paging=Paging(positions, addresses, *rest))
        self.hidden.index_put_((outputs.flatten(),), hidden.flatten(0, 1))
        if self._taps:
            features = torch.cat([seen[layer_id] for layer_id in self._taps], dim=2)
            self.features.index_put_((addresses.flatten(),), features.flatten(0, 1).to(STORED))
        return hidden

    def _decode(self, tokens: Tensor, positions: Tensor, **attention: Any) -> Tensor:
        embedded = self.stock.get_input_embeddings()(tokens)  # given the tokens, GPT-2 would search them for padding
        outputs = self.stock(inputs_embeds=embedded, position_ids=positions, use_cache=False, **attention)
        return outputs.last_hidden_state

    def trace(self, zero: Tensor) -> None:
        """Learns the attention layers from what the model passes to them. `zero` is [1, 1], beside the weights."""

        def decode(attend: Attend) -> None:
            self._hidden_size = self._decode(zero, zero, outrider_attend=attend).shape[-1]

        self.stock.config._attn_implementation = IMPLEMENTATION
        layers: list[tuple[Any, AttentionSpec]] = trace_attention(decode, self._windows)
        self.stock.config._attn_implementation = _ATTENTION
        self._key_shapes = {module: (spec.num_kv_heads, spec.head_size) for module, spec in layers}
        if len(self._key_shapes) < len(layers):
            raise ConfigError("it runs an attention layer more than once for each token")
        for module, spec in layers:
            module.outrider_window = spec.window


class Output(nn.Module):
    """Float32 logits for some rows of `hidden`. It is a program of its own so that its sizes do not multiply shapes."""

    def __init__(self, linear: nn.Module, config: Any, hidden: Tensor) -> None:
        super().__init__()
        self.linear, self.hidden = linear, hidden
        self.scale, self.softcap = logit_scale(config), logit_softcap(config)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.linear(self.hidden.index_select(0, rows)).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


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

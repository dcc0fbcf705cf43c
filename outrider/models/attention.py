"""Stands in for a stock model's attention, and learns its layers from what the model passes there."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from outrider.errors import ConfigError
from outrider.models.backend import AttentionSpec

IMPLEMENTATION = "outrider"
# Gets the layer, then queries, keys and values as [batch, heads, rows, head size], then the mask and the options.
# Gives [batch, rows, heads, head size]. A decoder is given one as `outrider_attend`.
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    outrider_attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if outrider_attend is None:
        raise ConfigError("its layers do not pass their arguments on to transformers' attention interface")
    return outrider_attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(IMPLEMENTATION, attention)


def trace_attention(
    decode: Callable[[Attend], object], windows: Sequence[int | None]
) -> list[tuple[nn.Module, AttentionSpec]]:
    """Each call of attention in one pass. `windows` are the reference's; the heads are those left in this shard."""
    layers: list[tuple[nn.Module, AttentionSpec]] = []

    def record(
        module: nn.Module, query: Tensor, key: Tensor, _value: Tensor, _mask: Any, options: dict[str, Any]
    ) -> Tensor:
        _, num_heads, _, head_size = query.shape
        spec = AttentionSpec(
            num_heads=num_heads,
            num_kv_heads=key.shape[1],
            head_size=head_size,
            scale=options.get("scaling") or head_size**-0.5,
            window=windows[len(layers)],
            softcap=options.get("softcap"),
        )
        layers.append((module, spec))
        return query.transpose(1, 2)

    decode(record)
    return layers

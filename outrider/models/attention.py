"""Replaces an HF model's attention, and learns its layers from what the model passes there."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from outrider.errors import ConfigError
from outrider.models.backend import AttentionSpec

IMPLEMENTATION = "outrider"
# Gets the layer, then queries, keys and values as [batch, heads, tokens, head size], then the mask and the options.
# Gives [batch, tokens, heads, head size]. A decoder is given one as `outrider_attend`.
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]
Windows = Sequence[int | None]  # for each call of attention, as the reference found them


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


def trace_attention(decode: Callable[[Attend], object], windows: Windows) -> list[tuple[nn.Module, AttentionSpec]]:
    """Each call of attention in a pass. The attention heads are this rank's."""
    layers: list[tuple[nn.Module, AttentionSpec]] = []

    def note_layer(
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

    decode(note_layer)
    return layers

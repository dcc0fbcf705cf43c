"""What a model's config says of its layers."""

from typing import Any

ATTENTION = {"full_attention", "sliding_attention"}
RECURRENT = {"linear_attention", "conv", "hybrid"}


def named_in(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def sliding_window(config: Any, layer: int | None = None) -> int | None:
    """That of one layer, or else of any."""
    types = getattr(config, "layer_types", None)
    slides = not types or "sliding_attention" in (types if layer is None else [types[layer]])
    is_known = hasattr(type(config), "sliding_window")  # or else the key is a leftover that stock ignores
    return config.sliding_window if slides and is_known else None

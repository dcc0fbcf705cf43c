"""What a model's config says of its layers."""

from typing import Any

from outrider.errors import ConfigError

ATTENTION = {"full_attention", "sliding_attention"}
RECURRENT = {"linear_attention", "conv", "hybrid"}
_RECURRENT_KEYS = ("state_size", "mamba_d_state")


def named_in(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def is_recurrent(config: Any) -> bool:
    return bool(named_in(config) & RECURRENT) or any(hasattr(config, key) for key in _RECURRENT_KEYS)


def refuse_others(config: Any, known: set[str]) -> None:
    if others := named_in(config) - known:
        raise ConfigError(f"it has {' and '.join(sorted(others))} layers")


def sliding_window(config: Any) -> int | None:
    """That of any layer, for refusing a model before its weights are read. Its masks have the last word."""
    types = named_in(config)
    slides = not types or "sliding_attention" in types
    is_known = hasattr(type(config), "sliding_window")  # or else the key is a leftover that stock ignores
    return config.sliding_window if slides and is_known else None

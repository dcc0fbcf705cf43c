"""Whether a model fits in its device's memory, and how large a cache fits beside it."""

from typing import Any

from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec
from outrider.models.loading import count_weight_bytes


def check_weights_fit(spec: ModelSpec, config: Any, free_bytes: int, widens: bool = False) -> None:
    """`widens` is for a device on which dtype="float32" widens the weights too."""
    name, needed = spec.checkpoint.source, count_weight_bytes(spec, config, widens)
    if needed > free_bytes:
        raise ConfigError(f"too little memory: {name} needs {gb(needed)} for its weights, and {gb(free_bytes)} is free")


def gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.3g} GB"

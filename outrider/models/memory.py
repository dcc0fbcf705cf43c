"""Whether a model fits in its device's memory, and how large a cache fits beside it."""

from typing import Any

from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec
from outrider.models.loading import count_weight_bytes

MIN_BLOCKS = 2
CACHE_SHARE = 0.5  # of the memory left after the weights


def check_weights_fit(spec: ModelSpec, config: Any, free_bytes: int, widens: bool = False) -> None:
    """`widens` is for a device on which dtype="float32" widens the weights too."""
    name, needed = spec.checkpoint.source, count_weight_bytes(spec, config, widens)
    if needed > free_bytes:
        raise ConfigError(f"too little memory: {name} needs {gb(needed)} for its weights, and {gb(free_bytes)} is free")


def count_blocks(
    spec: ModelSpec, block_bytes: int, free_bytes: int, share: float, block_size: int, context: int, max_idle: int
) -> int:
    budget = spec.kv_cache_memory_bytes or int(share * free_bytes)
    if budget > free_bytes:
        raise ConfigError(f"too little memory: kv_cache_memory_bytes is {gb(budget)}, and {gb(free_bytes)} is free")
    per_request = max(MIN_BLOCKS, -(-context // block_size))
    if budget < (per_request if spec.cache_must_hold_context else MIN_BLOCKS) * block_bytes:
        raise ConfigError(
            f"too little memory: one request of {context} tokens needs {gb(per_request * block_bytes)} of cache, "
            f"and there is {gb(budget)}, enough for {budget // block_bytes * block_size} tokens. "
            "Lower max_model_len or raise kv_cache_memory_bytes"
        )
    return min(budget // block_bytes, (per_request + 1) * spec.max_num_seqs + max_idle)


def gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.3g} GB"

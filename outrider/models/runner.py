"""A loaded model with its cache."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from outrider.errors import ConfigError
from outrider.models.backend import Backend, Forward
from outrider.models.batch import FlatBatch, Span
from outrider.models.checkpoint import ModelSpec
from outrider.models.collectives import ShardGroup
from outrider.models.loading import count_weight_bytes, load_model, read_card
from outrider.models.recurrence import Recurrence, StateCache
from outrider.models.sharding import shard_model
from outrider.models.stock import StockModel
from outrider.sched.costs import measure_passes
from outrider.sched.messages import MAX_UNSETTLED, StateUse

_CACHE_SHARE = 0.5  # of the memory left after the weights; pages are touched only when used
_MAX_DISTANCE = 0.15  # from the stock forward: above the noise of int8 inputs, far below that of a missed operation
_MIN_BLOCKS = 2
_STATE_SHARE = 0.25  # of the same memory, for recurrent states
_MIN_STATES = 2


class ModelRunner:
    def __init__(self, spec: ModelSpec, config: Any, backend: Backend, group: ShardGroup | None = None) -> None:
        """With a group this is one shard, and the others must make the same calls."""
        self.card = read_card(spec, config)
        self.capabilities = backend.capabilities
        self.max_rows = spec.max_num_batched_tokens
        name = spec.checkpoint.source
        needed, free = count_weight_bytes(spec, config), backend.free_bytes()
        if needed > free:
            raise ConfigError(f"too little memory: {name} needs {_gb(needed)} for its weights, and {_gb(free)} is free")
        try:
            stock = _load_stock(spec, config, backend, self.card.max_model_len, group)
        except (ConfigError, TypeError, AttributeError) as error:
            raise ConfigError(f"Outrider cannot run {name} ({config.model_type}): {error}") from error
        if group:
            numeric_class = f"{self.capabilities.numeric_class}/{group.size} shards"
            self.capabilities = msgspec.structs.replace(self.capabilities, numeric_class=numeric_class)
        max_slots = self.card.max_model_len + self.max_rows
        block_bytes = backend.block_bytes(stock.attention_layers) * spec.num_shards
        idle_bytes = spec.prefix_cache_bytes // (2 if stock.recurrences else 1)  # states get the other half
        self.max_idle_blocks = idle_bytes // block_bytes
        self.num_states = self.max_idle_states = 0
        self.states: StateCache | None = None
        if stock.recurrences:
            self.capabilities = msgspec.structs.replace(self.capabilities, trees=False)
            self.max_idle_states = min(self.max_idle_blocks, idle_bytes // backend.state_bytes(stock.recurrences))
            self.num_states = self._size_states(spec, stock.recurrences, backend)
            self.states = backend.new_states(stock.recurrences, self.num_states)
        free = backend.free_bytes()
        self.num_blocks = self._size_cache(spec, block_bytes, group.least(free) if group else free)
        self.cache = backend.new_cache(stock.attention_layers, self.num_blocks, max_slots)
        layout = None if group else stock.layout()  # a fused pass cannot stop to exchange sums
        fused = layout and backend.fuse(layout, self.cache, self.max_rows, self.states)
        self._forward: Forward = fused or functools.partial(stock.forward, cache=self.cache, states=self.states)
        if fault := self._find_fault(stock):
            raise ConfigError(f"Outrider cannot run {name} ({config.model_type}): {fault}")

    def forward(self, spans: list[Span]) -> np.ndarray:
        """Float32 logits for the wanted rows, valid until the next pass."""
        return self._forward(FlatBatch(spans))

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        self.cache.move(moves)

    def close(self) -> None:
        """Ends any processes that it started."""

    def measure_passes(self) -> dict[int, float]:
        """Seconds by number of rows. It overwrites the first cache blocks, so call it before any request."""
        max_rows = min(self.max_rows, self.card.max_model_len, _MIN_BLOCKS * self.capabilities.block_size)
        return measure_passes(lambda rows: self.forward([_trial_span([0] * rows, 0, range(_MIN_BLOCKS))]), max_rows)

    def _size_cache(self, spec: ModelSpec, block_bytes: int, free_bytes: int) -> int:
        block_size, context = self.capabilities.block_size, self.card.max_model_len
        budget = spec.kv_cache_memory_bytes or int(_CACHE_SHARE * free_bytes)
        if budget > free_bytes:
            raise ConfigError(
                f"too little memory: kv_cache_memory_bytes is {_gb(budget)}, and {_gb(free_bytes)} is free"
            )
        per_request = max(_MIN_BLOCKS, -(-context // block_size))
        if budget < (per_request if spec.cache_must_hold_context else _MIN_BLOCKS) * block_bytes:
            raise ConfigError(
                f"too little memory: one request of {context} tokens needs {_gb(per_request * block_bytes)} of cache, "
                f"and there is {_gb(budget)}, enough for {budget // block_bytes * block_size} tokens. "
                "Lower max_model_len or raise kv_cache_memory_bytes"
            )
        return min(budget // block_bytes, (per_request + 1) * spec.max_num_seqs + self.max_idle_blocks)

    def _size_states(self, spec: ModelSpec, recurrences: Sequence[Recurrence], backend: Backend) -> int:
        log_bytes = 4 * MAX_UNSETTLED * sum(recurrence.input_width for recurrence in recurrences)
        slot_bytes, budget = backend.state_bytes(recurrences) + log_bytes, int(_STATE_SHARE * backend.free_bytes())
        if budget < _MIN_STATES * slot_bytes:
            raise ConfigError(
                f"too little memory: recurrent states need {_gb(_MIN_STATES * slot_bytes)}, and there is {_gb(budget)}"
            )
        return min(budget // slot_bytes, _MIN_STATES * spec.max_num_seqs + self.max_idle_states)

    def _find_fault(self, stock: StockModel) -> str | None:
        """A token-mixing layer that we missed would leak one request into another, so try two together."""
        length = min(4, self.max_rows // 2, self.card.max_model_len)
        texts = np.random.default_rng(0).integers(self.card.vocab_size, size=(2, length)).tolist()
        packed = self.forward([_trial_span(text, 0, [block]) for block, text in enumerate(texts)]).copy()
        stepwise = [self.forward([_trial_span([token], slot, [0])]).copy() for slot, token in enumerate(texts[1])]
        if not np.isfinite(packed).all():
            return "its logits are not finite"
        if self.capabilities.is_invariant and not np.array_equal(packed[length:], np.concatenate(stepwise)):
            return "a request's logits depend on the rest of its batch"
        expected = np.concatenate([stock.reference(text) for text in texts])
        distance = np.median((packed - expected).std(axis=1) / expected.std(axis=1))
        return f"its logits differ from the stock forward by {distance:.0%}" if distance > _MAX_DISTANCE else None


def _load_stock(spec: ModelSpec, config: Any, backend: Backend, context: int, group: ShardGroup | None) -> StockModel:
    model = load_model(spec, config)
    if group:
        shard_model(model, group)
    stock = StockModel(model, backend, context)
    if group and stock.recurrences:
        raise ConfigError("its recurrent layers need tensor_parallel_size = 1")
    return stock


def _trial_span(tokens: list[int], first_slot: int, blocks: Sequence[int]) -> Span:
    """It wants all its logits, and keeps any recurrent state in the slot with its first block's number."""
    state = StateUse(blocks[0] if first_slot else None, first_slot, blocks[0], first_slot + len(tokens))
    return Span(tokens, first_slot, blocks, range(len(tokens)), state=state)


def _gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.3g} GB"

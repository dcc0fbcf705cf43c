"""A loaded model with its cache."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
from torch import Tensor

from outrider.errors import ConfigError
from outrider.models.backend import Backend, Forward, ResidentBackend, device_of
from outrider.models.base import Runner, trial_seq
from outrider.models.batch import FlatBatch, SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.collectives import TPGroup
from outrider.models.hf_model import HFModel
from outrider.models.hidden_states import STORED, HiddenStateBuffer, HiddenStateCache
from outrider.models.loading import load_model, read_model_info
from outrider.models.memory import MIN_BLOCKS, check_weights_fit, gb
from outrider.models.recurrence import Recurrence, StateCache
from outrider.models.reference import DRAFTING, take_reference
from outrider.models.refusals import refusing
from outrider.models.sharding import shard_model
from outrider.pass_costs import measure_passes
from outrider.protocol.messages import MAX_UNVERIFIED
from outrider.sampling.sample import DeviceLogits, Logits

_STATE_SHARE = 0.25  # of the memory left after the weights, for recurrent states
_MIN_STATES = 2


class ModelRunner(Runner):
    def __init__(self, spec: ModelSpec, config: Any, backend: Backend, group: TPGroup | None = None) -> None:
        """With a group this is one shard, and the others must make the same calls."""
        self.model_info = read_model_info(spec, config)
        self.capabilities = backend.capabilities
        self.max_num_tokens = spec.max_num_batched_tokens
        num_memories = 1  # shards on the host share one
        if isinstance(backend, ResidentBackend):
            self._cache_share, num_memories = backend.cache_share, spec.tp_size
        check_weights_fit(spec, config, num_memories * backend.free_bytes())
        aux_layer_ids = (
            HiddenStateBuffer(
                spec.aux_layer_ids, self.max_num_tokens, config.get_text_config().hidden_size, device_of(backend)
            )
            if spec.aux_layer_ids
            else None
        )
        model = load_model(spec, config)
        with refusing(spec, config):
            reference = take_reference(model, self._trial_texts(), self.model_info.max_model_len)
            if group:
                shard_model(model, group)
            stock = HFModel(model, backend, self.model_info.max_model_len, reference.windows, aux_layer_ids)
            if group and stock.recurrences:
                raise ConfigError("its recurrent layers need tensor_parallel_size = 1")
        del model  # and with it the parts that never run, such as a vision tower
        if group:
            numeric_class = f"{self.capabilities.numeric_class}/{group.size} shards"
            self.capabilities = msgspec.structs.replace(self.capabilities, numeric_class=numeric_class)
        max_slots = self.model_info.max_model_len + self.max_num_tokens
        feature_bytes = (
            self.capabilities.block_size * aux_layer_ids.rows[0].numel() * STORED.itemsize if aux_layer_ids else 0
        )
        block_bytes = (backend.block_bytes(stock.attention_layers) + feature_bytes) * spec.tp_size
        idle_bytes = spec.prefix_cache_bytes // (2 if stock.recurrences else 1)  # states get the other half
        self.max_idle_blocks = idle_bytes // block_bytes
        self.states: StateCache | None = None
        if stock.recurrences:
            self.capabilities = msgspec.structs.replace(self.capabilities, trees=False)
            self.max_idle_states = min(self.max_idle_blocks, idle_bytes // backend.state_bytes(stock.recurrences))
            self.num_states = self._size_states(spec, stock.recurrences, backend)
            self.states = backend.new_states(stock.recurrences, self.num_states)
        free = backend.free_bytes()
        self.num_blocks = self._size_cache(spec, block_bytes, num_memories * (group.least(free) if group else free))
        self.cache = backend.new_cache(stock.attention_layers, self.num_blocks, max_slots)
        self._features = aux_layer_ids and HiddenStateCache(
            aux_layer_ids, self.num_blocks * self.capabilities.block_size
        )
        layout = None if group else stock.layout()  # a fused pass cannot stop to exchange sums
        fused = layout and backend.fuse(layout, self.cache, self.max_num_tokens, self.states)
        self._forward: Forward = fused or functools.partial(stock.forward, cache=self.cache, states=self.states)
        with refusing(spec, config):
            if fault := self._find_fault(reference.logits, DRAFTING if spec.is_drafter else backend.precision):
                raise ConfigError(fault)

    def forward(self, seqs: list[SequenceInput]) -> Logits:
        if not self._features:
            return self._forward(FlatBatch(seqs))
        size = self.capabilities.block_size
        addresses = (seq.addresses(range(seq.first_slot, seq.num_slots), size) for seq in seqs)
        with self._features.keeping(list(itertools.chain.from_iterable(addresses))):
            return self._forward(FlatBatch(seqs))

    def read_hidden_states(self, addresses: Sequence[int]) -> Tensor:
        assert self._features
        return self._features.read(addresses)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        self.cache.move(moves)
        if self._features:
            self._features.move(moves)

    def measure_passes(self) -> dict[int, float]:
        max_num_tokens = min(
            self.max_num_tokens, self.model_info.max_model_len, MIN_BLOCKS * self.capabilities.block_size
        )
        return measure_passes(self._make_trial_pass, max_num_tokens)

    def _make_trial_pass(self, num_rows: int) -> None:
        logits = self.forward([trial_seq([0] * num_rows, 0, range(MIN_BLOCKS))])
        if isinstance(logits, DeviceLogits):
            logits.wait()

    def _size_states(self, spec: ModelSpec, recurrences: Sequence[Recurrence], backend: Backend) -> int:
        log_bytes = 4 * MAX_UNVERIFIED * sum(recurrence.input_width for recurrence in recurrences)
        slot_bytes, budget = backend.state_bytes(recurrences) + log_bytes, int(_STATE_SHARE * backend.free_bytes())
        if budget < _MIN_STATES * slot_bytes:
            raise ConfigError(
                f"too little memory: recurrent states need {gb(_MIN_STATES * slot_bytes)}, and there is {gb(budget)}"
            )
        return min(budget // slot_bytes, _MIN_STATES * spec.max_num_seqs + self.max_idle_states)

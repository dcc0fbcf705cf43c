"""A loaded model with its KV cache."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
from torch import Tensor

from outrider.errors import ConfigError
from outrider.models.backend import Backend, Forward, ResidentBackend, device_of
from outrider.models.base import Runner
from outrider.models.batch import FlatBatch, SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.collectives import TPGroup
from outrider.models.hf_model import HFModel
from outrider.models.hidden_states import STORED, HiddenStateBuffer, HiddenStateCache
from outrider.models.loading import check_weights_fit, gb, load_model, read_model_info
from outrider.models.recurrence import Recurrence, StateCache
from outrider.models.reference import DRAFTING, take_reference
from outrider.models.refusals import refusing
from outrider.models.sharding import shard_model
from outrider.protocol.messages import MAX_UNVERIFIED
from outrider.sampling.sample import Logits

_STATE_SHARE = 0.25  # of the memory left after the weights, for recurrent states
_MIN_STATES = 2


class ModelRunner(Runner):
    def __init__(self, spec: ModelSpec, config: Any, backend: Backend, group: TPGroup | None = None) -> None:
        """With a group this is one tensor-parallel rank, and the others must make the same calls."""
        self.model_info = read_model_info(spec, config)
        self.capabilities = backend.capabilities
        self.max_num_tokens = spec.max_num_batched_tokens
        num_memories = 1  # ranks on the host share one
        if isinstance(backend, ResidentBackend):
            self._cache_share, num_memories = backend.cache_share, spec.tp_size
        check_weights_fit(spec, config, num_memories * backend.free_bytes())
        aux_buffer = None
        if spec.aux_layer_ids:
            hidden_size = config.get_text_config().hidden_size
            aux_buffer = HiddenStateBuffer(spec.aux_layer_ids, self.max_num_tokens, hidden_size, device_of(backend))
        model = load_model(spec, config)
        with refusing(spec, config):
            reference = take_reference(model, self._trial_texts(), self.max_model_len)
            if group:
                shard_model(model, group)
            hf_model = HFModel(model, backend, self.max_model_len, reference.windows, aux_buffer)
            if group and hf_model.recurrences:
                raise ConfigError("its recurrent layers need tensor_parallel_size = 1")
        del model  # and with it the parts that never run, such as a vision tower
        if group:
            numeric_class = f"{self.capabilities.numeric_class}/{group.size} shards"
            self.capabilities = msgspec.structs.replace(self.capabilities, numeric_class=numeric_class)
        block_size = self.capabilities.block_size
        aux_bytes = block_size * aux_buffer.states[0].numel() * STORED.itemsize if aux_buffer else 0
        block_bytes = (backend.block_bytes(hf_model.attention_layers) + aux_bytes) * spec.tp_size
        self.states: StateCache | None = None
        if hf_model.recurrences:
            self.capabilities = msgspec.structs.replace(self.capabilities, trees=False)
            idle_bytes = spec.prefix_cache_bytes // 2  # for blocks, and as much for states
            spec = msgspec.structs.replace(spec, prefix_cache_bytes=idle_bytes)
            self.max_idle_states = idle_bytes // max(block_bytes, backend.state_bytes(hf_model.recurrences))
            self.num_states = self._size_states(spec, hf_model.recurrences, backend)
            self.states = backend.new_states(hf_model.recurrences, self.num_states)
        free = backend.free_bytes()
        self._size_cache(spec, block_bytes, num_memories * (group.least(free) if group else free))
        self.cache = backend.new_cache(hf_model.attention_layers, self.num_blocks, self.max_slots)
        self._hidden_states = aux_buffer and HiddenStateCache(aux_buffer, self.num_blocks * block_size)
        layout = None if group else hf_model.layout()  # a fused pass cannot stop to exchange sums
        fused = layout and backend.fuse(layout, self.cache, self.max_num_tokens, self.states)
        # `devices.cpu.fused.FusedPass` or its CUDA twin, if the model has a layout for them.
        self._forward: Forward = fused or functools.partial(hf_model.forward, cache=self.cache, states=self.states)
        with refusing(spec, config):
            if fault := self._find_fault(reference.logits, DRAFTING if spec.is_drafter else backend.precision):
                raise ConfigError(fault)

    def forward(self, seqs: list[SequenceInput]) -> Logits:
        if not self._hidden_states:
            return self._forward(FlatBatch(seqs))
        size = self.capabilities.block_size
        addresses = (seq.addresses(range(seq.first_slot, seq.num_slots), size) for seq in seqs)
        with self._hidden_states.keeping(list(itertools.chain.from_iterable(addresses))):
            return self._forward(FlatBatch(seqs))

    def read_hidden_states(self, addresses: Sequence[int]) -> Tensor:
        assert self._hidden_states
        return self._hidden_states.read(addresses)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        self.cache.move(moves)
        if self._hidden_states:
            self._hidden_states.move(moves)

    def _size_states(self, spec: ModelSpec, recurrences: Sequence[Recurrence], backend: Backend) -> int:
        log_bytes = 4 * MAX_UNVERIFIED * sum(recurrence.input_width for recurrence in recurrences)
        slot_bytes, budget = backend.state_bytes(recurrences) + log_bytes, int(_STATE_SHARE * backend.free_bytes())
        if budget < _MIN_STATES * slot_bytes:
            raise ConfigError(
                f"too little memory: recurrent states need {gb(_MIN_STATES * slot_bytes)}, and there is {gb(budget)}"
            )
        return min(budget // slot_bytes, _MIN_STATES * spec.max_num_seqs + self.max_idle_states)

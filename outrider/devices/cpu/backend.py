"""Chooses the CPU's number formats and builds its modules."""

from collections.abc import Sequence
from typing import Any

import joblib
import torch
from torch import Tensor, nn

from outrider.devices.cpu import cache, memory
from outrider.devices.cpu.fused import FusedPass, can_fuse
from outrider.devices.cpu.kernels import formats, rowwise
from outrider.devices.cpu.kernels.attention import PAGE_TOKENS
from outrider.devices.cpu.kernels.isa import HAS_BF16_DOT, HAS_INT16_DOT, ISA
from outrider.devices.cpu.kernels.program import ThreadPool
from outrider.devices.cpu.layers import Linear, Rowwise, padded_floats
from outrider.devices.cpu.states import CpuStates, state_bytes
from outrider.devices.cpu.weights import FixedPointRows
from outrider.models.backend import Activation, AttentionSpec, Backend, Forward, PagedCache, Rows
from outrider.models.checkpoint import ModelSpec
from outrider.models.layout import DecoderLayout
from outrider.models.recurrence import Recurrence, StateCache
from outrider.protocol.messages import Capabilities

CAN_ROUND_INPUTS = HAS_BF16_DOT or HAS_INT16_DOT
_ROUNDED_WEIGHTS = formats.PALETTE_DOT if HAS_BF16_DOT else formats.INT16_DOT
_ROUNDED_KEYS = formats.BFLOAT16_DOT if HAS_BF16_DOT else formats.BFLOAT16
_WIDENED = {torch.float32: formats.FLOAT32, torch.float16: formats.FLOAT16, torch.bfloat16: formats.BFLOAT16}
_ACTIVATIONS = {
    "silu": rowwise.SILU,
    "gelu": rowwise.GELU,
    "gelu_tanh": rowwise.GELU_TANH,
    "relu": rowwise.RELU,
    "tanh": rowwise.TANH,
    "sigmoid": rowwise.SIGMOID,
}


def create(spec: ModelSpec, config: Any) -> Backend:
    is_bfloat16 = spec.dtype == "bfloat16" or (spec.dtype == "auto" and config.dtype == torch.bfloat16)
    num_threads = max(1, (spec.num_threads or joblib.cpu_count(only_physical_cores=True)) // spec.tp_size)
    rounds_inputs = is_bfloat16 and CAN_ROUND_INPUTS
    return CpuBackend(num_threads, rounds_inputs, int8=spec.quantization == "int8", rough=spec.is_drafter)


class CpuBackend:
    collectives = "gloo"

    def __init__(self, num_threads: int, rounds_inputs: bool = False, int8: bool = False, rough: bool = False) -> None:
        self._pool = ThreadPool(num_threads)
        self._arena = memory.Arena()
        self._rounds_inputs = rounds_inputs
        self._int8 = int8
        self._int8_format = formats.ROUGH_INT8_DOT if rough and HAS_INT16_DOT else formats.INT8_DOT
        self._key_format = _ROUNDED_KEYS if rounds_inputs else formats.FLOAT32
        self.precision = ("int8+" if int8 else "") + ("bfloat16" if rounds_inputs else "float32")
        self.capabilities = Capabilities(f"cpu/{ISA.name}/{self.precision}", block_size=PAGE_TOKENS, trees=True)

    def free_bytes(self) -> int:
        return memory.free_bytes()

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        if self._int8:
            format_ = self._int8_format
        elif self._rounds_inputs and weight.dtype == torch.bfloat16:
            format_ = _ROUNDED_WEIGHTS
        else:
            format_ = _WIDENED[weight.dtype]
        return Linear(self._pool, format_, weight.detach(), bias, self._arena)

    def weight_rows(self, linear: nn.Module) -> Rows | None:
        assert isinstance(linear, Linear)
        return None if linear.scales is None else FixedPointRows(linear.panels, linear.scales, linear.in_features)

    def norm(self, gain: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> nn.Module:
        length = formats.round_up(len(gain), formats.MAX_BLOCK_VALUES)
        return Rowwise(
            self._pool,
            rowwise.LAYER_NORM if centered else rowwise.RMS_NORM,
            gain=padded_floats(gain, length),
            bias=None if bias is None else padded_floats(bias, length),
            epsilon=epsilon,
        )

    def activation(self, name: Activation) -> nn.Module:
        return Rowwise(self._pool, _ACTIVATIONS[name])

    def block_bytes(self, layers: Sequence[AttentionSpec]) -> int:
        return cache.block_bytes(layers, self._key_format)

    def new_cache(self, layers: Sequence[AttentionSpec], num_blocks: int, max_slots: int) -> PagedCache:
        memory.return_freed_memory()
        return cache.CpuCache(self._pool, layers, self._key_format, num_blocks, max_slots)

    def state_bytes(self, recurrences: Sequence[Recurrence]) -> int:
        return sum(map(state_bytes, recurrences))

    def new_states(self, recurrences: Sequence[Recurrence], num_slots: int) -> StateCache:
        return CpuStates(self._pool, recurrences, num_slots)

    def fuse(
        self, layout: DecoderLayout, paged: PagedCache, /, max_num_tokens: int, states: StateCache | None = None
    ) -> Forward | None:
        assert isinstance(paged, cache.CpuCache) and isinstance(states, CpuStates | None)
        return FusedPass(self._pool, layout, paged, max_num_tokens, states) if can_fuse(layout) else None

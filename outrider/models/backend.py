"""What a device family provides. Each operation must be batch-invariant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from outrider.models.batch import FlatBatch
from outrider.models.layout import DecoderLayout
from outrider.models.recurrence import Recurrence, StateCache
from outrider.protocol.messages import Capabilities
from outrider.sampling.sample import DeviceLogits, Logits

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"]
Forward = Callable[[FlatBatch], Logits]  # float32 [logits indices, vocabulary], valid until the next forward pass


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # how many positions a token sees, its own included
    softcap: float | None = None


class Rows(Protocol):
    def __getitem__(self, indices: Tensor) -> Tensor: ...


class PagedCache(Protocol):
    """A KV cache. Slot s of block b has the address b * block_size + s."""

    def begin(self, batch: FlatBatch) -> None:
        """Called before a forward pass, with the batch that `attend` will see."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Stores the new keys and values, then attends. Tensors are [tokens, heads, head size]."""

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies slots in order, each from one address to another."""


class Backend(Protocol):
    capabilities: Capabilities
    precision: str  # its number formats, joined by "+"
    collectives: str  # the library of torch.distributed that joins this device's tensor-parallel ranks

    def free_bytes(self) -> int: ...

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        """`weight` is [outputs, inputs] in the checkpoint's precision. The module maps float32 to float32."""

    def weight_rows(self, linear: nn.Module) -> Rows | None:
        """A way to read a linear layer's weights back by row, if that loses next to nothing."""

    def norm(self, gain: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> nn.Module: ...

    def activation(self, name: Activation) -> nn.Module: ...

    def block_bytes(self, layers: Sequence[AttentionSpec]) -> int: ...

    def new_cache(self, layers: Sequence[AttentionSpec], num_blocks: int, max_slots: int) -> PagedCache:
        """`max_slots` bounds the slots of one request. There may be no layers."""

    def state_bytes(self, recurrences: Sequence[Recurrence]) -> int:
        """Of one slot, without the inputs of its unverified tokens."""

    def new_states(self, recurrences: Sequence[Recurrence], num_slots: int) -> StateCache: ...

    def fuse(
        self, layout: DecoderLayout, cache: PagedCache, /, max_num_tokens: int, states: StateCache | None = None
    ) -> Forward | None:
        """The whole forward pass without the framework between its operations, if the backend has one."""


@runtime_checkable
class ResidentBackend(Protocol):
    """What a backend adds if activations and logits stay on its device. Any other one works on host tensors."""

    device: torch.device
    cache_share: float  # of the memory left after the weights

    def keep_logits(self, logits: Tensor) -> DeviceLogits: ...


def device_of(backend: Backend) -> torch.device:
    """Where the backend's modules, cache and states want their inputs."""
    return backend.device if isinstance(backend, ResidentBackend) else torch.device("cpu")


def logits_handover(backend: Backend) -> Callable[[Tensor], Logits]:
    """Logits stay on a resident backend's device. From any other, they come as an array."""
    return backend.keep_logits if isinstance(backend, ResidentBackend) else Tensor.numpy


def batch_tensors(batch: FlatBatch, device: torch.device) -> list[Tensor]:
    """Its tokens, positions and logits indices."""
    return [torch.from_numpy(array).to(device) for array in (batch.tokens, batch.positions, batch.logits_indices)]

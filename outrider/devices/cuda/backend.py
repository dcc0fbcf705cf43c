"""Checks the card, chooses its number formats and builds its modules."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import triton
from pydantic import Field
from torch import Tensor, distributed, nn

from outrider.devices.cuda import MEMORY_SHARE, layers
from outrider.devices.cuda.cache import BLOCK_SIZE, CudaCache, block_bytes
from outrider.devices.cuda.fused import FusedPass, can_fuse
from outrider.devices.cuda.kernels.common import IS_INTERPRETED, IS_ROCM
from outrider.devices.cuda.logits import CudaLogits
from outrider.devices.cuda.states import CudaStates, state_bytes
from outrider.devices.options import DeviceOptions
from outrider.errors import ConfigError
from outrider.models import collectives
from outrider.models.backend import Activation, AttentionSpec, Backend, Forward, PagedCache
from outrider.models.checkpoint import ModelSpec
from outrider.models.layout import DecoderLayout
from outrider.models.recurrence import Recurrence, StateCache
from outrider.protocol.messages import Capabilities
from outrider.sampling.sample import DeviceLogits

_OLDEST_NVIDIA = (8, 0)


class _Options(DeviceOptions):
    gpu_memory_utilization: float = Field(default=MEMORY_SHARE, gt=0, le=1)


def create(spec: ModelSpec, config: Any) -> Backend:
    options = _Options.of(spec)
    if not IS_INTERPRETED:
        _check_cards(spec.tp_size)
    dtype = config.dtype if spec.dtype == "auto" else getattr(torch, spec.dtype)
    return CudaBackend(
        torch.device("cpu" if IS_INTERPRETED else "cuda"),
        dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32,
        spec.quantization == "int8",
        options.gpu_memory_utilization,
        working_bytes=2 * 4 * spec.max_num_batched_tokens * config.get_text_config().vocab_size,  # logits and scores
    )


def _check_cards(tp_size: int) -> None:
    if (count := torch.cuda.device_count()) < tp_size:
        names = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"] * IS_ROCM + ["CUDA_VISIBLE_DEVICES"]
        limits = "".join(f", with {name}={os.environ[name]!r}" for name in names if name in os.environ)
        raise ConfigError(f"the model needs {tp_size} GPU(s), and torch {torch.__version__} sees {count}{limits}")
    if len(names := sorted({torch.cuda.get_device_name(rank) for rank in range(tp_size)})) > 1:
        raise ConfigError(f"the ranks of a model need cards of one kind, and these are {' and '.join(names)}")
    if not IS_ROCM and torch.cuda.get_device_capability(0) < _OLDEST_NVIDIA:
        raise ConfigError(f"the {names[0]} is too old: the kernels need compute capability 8.0 or later")


def _nccl(store: Any, rank: int, size: int) -> tuple[Any, torch.device]:
    """A rank joins before it loads anything, so from here on "cuda" means its own card."""
    torch.cuda.set_device(rank)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL has no authentication
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # or torch polls the store, which is gone after loading
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = collectives.TIMEOUT
    return nccl(store, rank, size, options), torch.device("cuda", rank)


collectives.LIBRARIES["nccl"] = _nccl


@dataclass(eq=False)
class CudaBackend:
    """Inputs of matmuls and the cache are of `dtype`, and all else is float32. Off a card, Triton interprets."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    int8: bool = False
    memory_share: float = 1.0
    working_bytes: int = 0
    cache_share = 0.8  # the rest is for a drafter in the same process

    def __post_init__(self) -> None:
        self._is_card = self.device.type == "cuda"
        self.collectives = "nccl" if self._is_card else "gloo"
        card = torch.cuda.get_device_name(0) if self._is_card else "interpreter"
        self.precision = ("int8+" if self.int8 else "") + str(self.dtype).removeprefix("torch.")
        numeric_class = f"cuda/{card}/triton {triton.__version__}/{self.precision}"
        self.capabilities = Capabilities(numeric_class, block_size=BLOCK_SIZE, trees=True)

    def free_bytes(self) -> int:
        if not self._is_card:
            return psutil.virtual_memory().available
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        unused_share = int(self.memory_share * total) - torch.cuda.memory_reserved()  # of this process
        return max(0, min(free, unused_share) - self.working_bytes)

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return layers.Linear.of(self.device, weight, bias, self.dtype, self.int8)

    def weight_rows(self, linear: nn.Module) -> None:
        return None

    def norm(self, gain: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> nn.Module:
        return layers.Norm(self.device, gain, bias, epsilon, centered)

    def activation(self, name: Activation) -> nn.Module:
        return layers.Activation(self.device, name)

    def block_bytes(self, layers: Sequence[AttentionSpec]) -> int:
        return block_bytes(layers, self.dtype)

    def new_cache(self, layers: Sequence[AttentionSpec], num_blocks: int, max_slots: int) -> PagedCache:
        return CudaCache(self.device, self.dtype, layers, num_blocks, max_slots)

    def state_bytes(self, recurrences: Sequence[Recurrence]) -> int:
        return sum(map(state_bytes, recurrences))

    def new_states(self, recurrences: Sequence[Recurrence], num_slots: int) -> StateCache:
        return CudaStates(self.device, recurrences, num_slots)

    def fuse(
        self, layout: DecoderLayout, paged: PagedCache, /, max_num_tokens: int, states: StateCache | None = None
    ) -> Forward | None:
        assert isinstance(paged, CudaCache) and isinstance(states, CudaStates | None)
        return FusedPass(layout, paged, max_num_tokens, states, use_graphs=self._is_card) if can_fuse(layout) else None

    def keep_logits(self, logits: Tensor) -> DeviceLogits:
        return CudaLogits(logits)

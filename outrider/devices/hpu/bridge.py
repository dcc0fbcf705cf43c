"""Every call into Intel's PyTorch bridge. `PT_HPU_LAZY_MODE` chooses its mode as it is imported."""

import contextlib
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from outrider.errors import ConfigError
from outrider.models.collectives import LIBRARIES

_MAX_COMPILATIONS = 1 << 16  # dynamo's own limit is a handful of shapes
_MODULE, _VISIBLE_MODULES = "HLS_MODULE_ID", "HABANA_VISIBLE_MODULES"
_LAZY_COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
_groups: list[Any] = []  # never freed: HCCL's destructor waits for every rank, even a dead one


class Bridge:
    """The process takes a card at the first call that needs one, and keeps it."""

    def __init__(self) -> None:
        try:
            from habana_frameworks.torch import core, hpu
            from habana_frameworks.torch.distributed import hccl
            from habana_frameworks.torch.utils.internal import is_lazy
        except ImportError as error:
            raise ConfigError(f"the device hpu needs Intel's habana_frameworks: {error}") from None
        if not hpu.is_available():
            raise ConfigError("the device hpu needs a Gaudi card, and this process sees none")
        self._core, self._hpu, self._hccl = core, hpu, hccl
        self.is_lazy: bool = is_lazy()

    @property
    def card_name(self) -> str:
        return self._hpu.get_device_name()

    def prepare_ranks(self, count: int) -> str:
        """Checks that this many can run, and returns the name of their collectives library."""
        modules = os.environ.get(_VISIBLE_MODULES)
        if (num_cards := len(modules.split(",")) if modules else self._hpu.device_count()) < count:
            raise ConfigError(f"tensor_parallel_size is {count}, and this process sees {num_cards} Gaudi card(s)")
        # Too late to set it here: the bridge reads it as it is imported, which importing torch may do.
        if self.is_lazy and os.environ.get(_LAZY_COLLECTIVES, "").lower() not in ("true", "1"):
            raise ConfigError(f"in lazy mode, tensor_parallel_size above 1 needs {_LAZY_COLLECTIVES}=true on the node")
        LIBRARIES["hccl"] = self.join
        return "hccl"

    def join(self, store: Any, rank: int, size: int) -> tuple[Any, torch.device]:
        """Chooses this rank's card among the visible modules, and joins the others over HCCL."""
        os.environ.setdefault("HCCL_SOCKET_IFNAME", "lo")  # the ranks share a node, and nobody else need reach them
        earlier = os.environ.pop(_MODULE, None)  # Intel would keep an inherited one, the same for every rank
        self._hccl.initialize_distributed_hpu(world_size=size, rank=rank, local_rank=rank)
        if self._hpu.is_initialized() and os.environ[_MODULE] != earlier:
            del os.environ[_MODULE]
            raise ConfigError("tensor_parallel_size above 1 needs a process that has not yet taken a Gaudi card")
        _groups.append(self._hccl.ProcessGroupHCCL(store, rank, size, f"outrider-{len(_groups)}"))
        return _groups[-1], torch.device("hpu")

    def free_bytes(self) -> int:
        if self.is_lazy:
            self._core.mark_step()
        self._hpu.synchronize()
        return self._hpu.mem_get_info()[0]

    def place(self, module: nn.Module) -> None:
        module.to("hpu")

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to("hpu")

    def prepare(self, program: nn.Module, has_collectives: bool = False) -> nn.Module:
        """From now on, the first call with each shape builds what later ones replay."""
        if self.is_lazy:
            self._core.mark_step()  # or else the first graph would capture the zeroing of the caches
            return self._hpu.wrap_in_hpu_graph(program)
        # Layer by layer: they share one graph, where a whole model would be traced in full for every shape.
        layers = [module for module in program.modules() if isinstance(module, GradientCheckpointingLayer)]
        for module in layers or [program]:
            module.forward = torch.compile(
                module.forward, backend="hpu_backend", dynamic=False, fullgraph=not has_collectives
            )
        return program

    def warming_up(self) -> contextlib.AbstractContextManager[object]:
        if self.is_lazy:
            return contextlib.nullcontext()
        limits = {"recompile_limit": _MAX_COMPILATIONS, "accumulated_recompile_limit": _MAX_COMPILATIONS}
        return torch._dynamo.config.patch(limits)

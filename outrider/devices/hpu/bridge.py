"""Every call into Intel's PyTorch bridge. `PT_HPU_LAZY_MODE` chooses its mode as it is imported."""

import contextlib

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from outrider.errors import ConfigError

_MAX_COMPILATIONS = 1 << 16  # dynamo's own limit is a handful of shapes


class Bridge:
    def __init__(self) -> None:
        try:
            from habana_frameworks.torch import core, hpu
            from habana_frameworks.torch.utils.internal import is_lazy
        except ImportError as error:
            raise ConfigError(f"the device hpu needs Intel's habana_frameworks: {error}") from None
        if not hpu.is_available():
            raise ConfigError("the device hpu needs a Gaudi card, and this process sees none")
        self._core, self._hpu = core, hpu
        self.is_lazy: bool = is_lazy()
        self.card_name: str = hpu.get_device_name()

    def free_bytes(self) -> int:
        if self.is_lazy:
            self._core.mark_step()
        self._hpu.synchronize()
        return self._hpu.mem_get_info()[0]

    def place(self, module: nn.Module) -> None:
        module.to("hpu")

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to("hpu")

    def prepare(self, program: nn.Module) -> nn.Module:
        """From now on, the first call with each shape builds what later ones replay."""
        if self.is_lazy:
            self._core.mark_step()  # or else the first graph would record the zeroing of the caches
            return self._hpu.wrap_in_hpu_graph(program)
        # Layer by layer: they share one graph, where a whole model would be traced in full for every shape.
        layers = [module for module in program.modules() if isinstance(module, GradientCheckpointingLayer)]
        for module in layers or [program]:
            module.forward = torch.compile(module.forward, backend="hpu_backend", dynamic=False, fullgraph=True)
        return program

    def warming_up(self) -> contextlib.AbstractContextManager[object]:
        if self.is_lazy:
            return contextlib.nullcontext()
        limits = {"recompile_limit": _MAX_COMPILATIONS, "accumulated_recompile_limit": _MAX_COMPILATIONS}
        return torch._dynamo.config.patch(limits)

"""Makes modules from a checkpoint's tensors, checking each shape, and gives the tensors back after training."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from outrider.errors import ConfigError
from outrider.models.swapping import linear_of


class RmsNorm(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(weight, requires_grad=False), eps
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        scaled = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype) * self.weight
        return scaled if self.bias is None else scaled + self.bias


class Weights:
    """Each tensor is taken once, so that one which no module wants is noticed."""

    def __init__(self, tensors: Mapping[str, Tensor], renames: Iterable[tuple[str, str]] = ()) -> None:
        """`renames` are patterns and their replacements, which turn every layout's names into one."""
        self._tensors = dict(tensors)
        for pattern, replacement in renames:
            self._tensors = {re.sub(pattern, replacement, name): each for name, each in self._tensors.items()}
        self.modules: dict[str, nn.Module] = {}

    def __contains__(self, module: str) -> bool:
        return f"{module}.weight" in self._tensors

    def count(self, pattern: str) -> int:
        """How many modules there are, numbered from 0 at the pattern's braces."""
        return next(index for index in range(len(self._tensors) + 1) if pattern.format(index) not in self)

    def shape(self, module: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[f"{module}.weight"].shape) if module in self else None

    def take(self, name: str, *shape: int | None) -> Tensor:
        """A size of None stands for any."""
        if name not in self._tensors:
            raise ConfigError(f"it lacks the tensor {name}")
        tensor = self._tensors.pop(name)
        found = list(tensor.shape)
        if len(found) != len(shape) or any(size not in (None, own) for size, own in zip(shape, found, strict=True)):
            raise ConfigError(f"its {name} has the shape {found}, where {list(shape)} was expected")
        return tensor

    def take_any(self, name: str, *shape: int | None) -> Tensor | None:
        return self.take(name, *shape) if name in self._tensors else None

    def linear(self, name: str, num_outputs: int | None, num_inputs: int) -> nn.Linear:
        weight = self.take(f"{name}.weight", num_outputs, num_inputs)
        layer = self.modules[name] = linear_of(weight, self.take_any(f"{name}.bias", len(weight)))
        return layer

    def norm(self, name: str, width: int, eps: float) -> RmsNorm:
        norm = RmsNorm(self.take(f"{name}.weight", width), self.take_any(f"{name}.bias", width), eps)
        self.modules[name] = norm
        return norm

    def norm_if_any(self, name: str, width: int, eps: float) -> nn.Module:
        return self.norm(name, width, eps) if name in self else nn.Identity()

    def finish(self, ignored: str) -> None:
        if left := sorted(name for name in self._tensors if not re.search(ignored, name)):
            raise ConfigError(f"it has the tensor {left[0]}, which is no part of this kind of head")
        self._tensors.clear()

    def current(self) -> dict[str, Tensor]:
        """The tensors of all linear layers and norms that were made from it."""
        return {
            f"{name}.{part}": tensor.detach()
            for name, module in self.modules.items()
            for part in ("weight", "bias")
            if (tensor := getattr(module, part)) is not None
        }

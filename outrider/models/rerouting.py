"""Catches torch functions that a model calls outside any module that we can swap, such as in an expert router."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outrider.errors import ConfigError
from outrider.models.backend import Backend

# These give an element the same bits wherever it lies in a batch. Any other function that gives floats is refused.
_BATCH_INVARIANT = {
    *("empty", "zeros", "ones", "full", "arange", "tensor", "new_empty", "new_zeros", "new_ones", "new_full"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "zero_", "fill_"),
    *("__get__", "to", "float", "type", "type_as", "cpu", "clone", "copy_", "contiguous", "detach", "dropout"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "t"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "roll", "pad", "narrow"),
    *("cat", "concat", "concatenate", "stack", "split", "chunk", "unbind"),
    *("__getitem__", "embedding", "index_select", "gather", "scatter", "scatter_", "masked_fill", "masked_fill_"),
    *("where", "max", "amax", "maximum", "min", "amin", "minimum", "clamp", "clamp_", "relu", "abs", "floor"),
    *("add", "add_", "sub", "sub_", "__rsub__", "neg", "mul", "mul_", "div", "div_", "__rdiv__", "__rtruediv__"),
    *("square", "sqrt", "rsqrt", "reciprocal", "log"),
}
_PLAIN_EXPONENTS = (-1, -0.5, 0.5, 2, 3)  # torch computes these with the operations above


class Rerouting(TorchFunctionMode):
    """It slows every torch call a little, so keep it on only for a model that `was_needed` it."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._modules: dict[object, nn.Module] = {}
        self._sigmoid = backend.activation("sigmoid")
        silu, tanh = backend.activation("silu"), backend.activation("tanh")
        self._replacements: dict[str, Callable[..., Any]] = {
            "linear": self._linear,
            "layer_norm": self._layer_norm,
            "softmax": self._softmax,
            "sum": _sum,
            "mean": _mean,
            "topk": _topk,
            "sigmoid": self._sigmoid,
            "silu": lambda input, inplace=False: silu(input),
            "tanh": tanh,
        }
        self.was_needed = False
        self.refuses_unknown = False  # for a trial pass: later ones make the same calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in self._replacements and (not args or args[0].is_floating_point()):
            self.was_needed = True
            return self._replacements[name](*args, **kwargs)
        result = func(*args, **kwargs)
        if self.refuses_unknown and _has_floats(result) and not _is_batch_invariant(name, args):
            raise ConfigError(f"it calls torch's {name} in a place where Outrider has no batch-invariant kernel for it")
        return result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        key = ("linear", _identity(weight), _identity(bias))
        if key not in self._modules:
            self._modules[key] = self._backend.linear(weight, bias)
        return self._modules[key](input)

    def _layer_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        width = math.prod(normalized_shape)
        key = ("layer_norm", width, _identity(weight), _identity(bias), eps)
        if key not in self._modules:
            gain = torch.ones(width) if weight is None else weight.flatten()
            self._modules[key] = self._backend.norm(gain, None if bias is None else bias.flatten(), eps, True)
        return self._modules[key](input.flatten(-len(normalized_shape))).view(input.shape)

    def _softmax(self, input: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
        sigmoids = self._sigmoid(input - input.amax(dim, keepdim=True))
        exponentials = sigmoids / (1 - sigmoids)  # precise, since no sigmoid is above one half
        return exponentials / _sum(exponentials, dim, keepdim=True)


def _identity(weight: Tensor | None) -> object:
    if weight is None:
        return None
    if not isinstance(weight, nn.Parameter):
        raise ConfigError("it multiplies by weights that it computes on the way, which Outrider cannot pack")
    return weight.data_ptr(), weight.shape


def _sum(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """Adds halves together. Torch chooses the order of its own sums by the shape of the batch."""
    if not isinstance(dim, int):
        raise ConfigError("it sums over several dimensions at once, for which Outrider has no batch-invariant kernel")
    terms = input.movedim(dim, -1)
    if padding := (1 << (terms.shape[-1] - 1).bit_length()) - terms.shape[-1]:
        terms = nn.functional.pad(terms, (0, padding))
    while terms.shape[-1] > 1:
        terms = torch.add(*terms.chunk(2, -1))
    total = terms.clone() if input.shape[dim] == 1 else terms  # a caller may divide its input by it in place
    return total.movedim(-1, dim) if keepdim else total.squeeze(-1)


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _sum(input, dim, keepdim) / input.shape[dim]


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Always sorted, since the order of the chosen experts is that of a later sum."""
    return torch.topk(input, k, dim, largest, sorted=True)


def _has_floats(result: Any) -> bool:
    parts = result if isinstance(result, tuple | list) else [result]
    return any(isinstance(part, Tensor) and part.is_floating_point() for part in parts)


def _is_batch_invariant(name: str, args: tuple[Any, ...]) -> bool:
    if name in ("pow", "__pow__"):
        return len(args) == 2 and isinstance(args[1], int | float) and args[1] in _PLAIN_EXPONENTS
    return name in _BATCH_INVARIANT

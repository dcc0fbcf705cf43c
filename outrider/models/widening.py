"""Runs HF modules in float32 while their weights stay in 16 bits, so that a reference takes little memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_NARROW = (torch.bfloat16, torch.float16)
_SELECTIONS = ("__getitem__", "embedding")
_WIDENED_AT_ONCE = 1 << 20  # values, which then stay in the processor's cache


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    input, out = input.float(), torch.empty(*input.shape[:-1], len(weight))
    step = max(1, _WIDENED_AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        out[..., first : first + step] = nn.functional.linear(input, weight[first : first + step].float())
    return out if bias is None else out + bias


class Widening(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "linear":
            return _linear(*args, **kwargs)
        if name == "__get__":  # an attribute of a tensor
            return func(*args)
        if name in _SELECTIONS:
            return _widen(func(*args, **kwargs))
        return func(*map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()})

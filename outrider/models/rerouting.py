"""Catches torch functions that a model calls outside any module that we can swap, such as in an expert router."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outrider.errors import ConfigError
from outrider.models.backend import Activation, Backend

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "tanh": "tanh", "sigmoid": "sigmoid"}
# Torch rounds these differently from one batch shape to another, and some of them mix tokens.
_BATCH_DEPENDENT = {
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "scaled_dot_product_attention"),
    *("gelu", "mish", "softplus", "exp", "expm1", "cumsum"),
}


class Rerouting(TorchFunctionMode):
    """It slows every torch call a little, so keep it on only for a model that `was_needed` it."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._modules: dict[object, nn.Module] = {}

    @property
    def was_needed(self) -> bool:
        return bool(self._modules)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "linear":
            return self._linear(*args, **(kwargs or {}))
        if name in _ACTIVATIONS:
            if name not in self._modules:
                self._modules[name] = self._backend.activation(_ACTIVATIONS[name])
            return self._modules[name](args[0])
        # Older transformers compute rotary angles by an outer product, which has no sums to order.
        is_outer_product = name in ("matmul", "__matmul__") and args[0].shape[-1] == 1
        if name in _BATCH_DEPENDENT and not is_outer_product:
            raise ConfigError(f"it calls torch's {name} in a place where Outrider has no batch-invariant kernel for it")
        return func(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        key = (weight.data_ptr(), weight.shape)
        if not isinstance(weight, nn.Parameter):
            raise ConfigError("it multiplies by weights that it computes on the way, which Outrider cannot pack")
        if key not in self._modules:
            self._modules[key] = self._backend.linear(weight, bias)
        return self._modules[key](input)

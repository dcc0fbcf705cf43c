"""Replaces an HF model's modules with a backend's. Afterwards its activations are float32."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from outrider.errors import ConfigError
from outrider.models.backend import Activation, Backend, device_of
from outrider.models.widening import Widening

_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
}


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def swap_modules(parent: nn.Module, backend: Backend, max_positions: int) -> None:
    for name, child in parent.named_children():
        replacement = _replacement(child, backend, max_positions)
        if replacement is None:
            swap_modules(child, backend, max_positions)
        else:
            setattr(parent, name, replacement)


def _replacement(module: Any, backend: Backend, max_positions: int) -> nn.Module | None:
    class_name = type(module).__name__
    if isinstance(module, nn.Linear):
        return backend.linear(module.weight, module.bias)
    if isinstance(module, Conv1D):
        return backend.linear(module.weight.T, module.bias)
    if isinstance(module, nn.Embedding):
        return _widen_embedding(module, device_of(backend))
    if class_name.endswith("Norm"):
        return _matching_norm(module, backend)
    if class_name in _ACTIVATIONS:
        return backend.activation(_ACTIVATIONS[class_name])
    if is_rotary(module):
        return RotaryTable(module, max_positions, device_of(backend))
    if class_name.endswith("Experts") and {name for name, _ in module.named_parameters()} == Experts.WEIGHTS:
        return Experts(module, backend)
    return None


def _matching_norm(module: Any, backend: Backend) -> nn.Module | None:
    """Every family has its own norm class, so find ours by what the original computes."""
    weight, bias = getattr(module.float(), "weight", None), getattr(module, "bias", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.ndim != 1 or epsilon is None:
        return None
    probe = torch.linspace(-1, 3, len(weight))[None]
    for gain, centered in ((weight, False), (weight, True), (1 + weight, False), (1 + weight, True)):
        candidate = backend.norm(gain, bias, epsilon, centered)
        if torch.allclose(candidate(probe.to(device_of(backend))).cpu(), module(probe), rtol=1e-4, atol=1e-4):
            return candidate
    return None


class _WideningEmbedding(nn.Embedding):
    table: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self.table[input].float()


def _widen_embedding(module: Any, device: torch.device) -> nn.Module:
    """Keeps the table in its own precision, underneath whatever a subclass does around the lookup."""
    original = type(module)
    module.table = module.weight.detach().to(device, copy=True)  # so that the checkpoint's file can be unmapped
    module.weight = nn.Parameter(torch.empty(0), requires_grad=False)
    module.__class__ = (
        _WideningEmbedding if original is nn.Embedding else type(original.__name__, (original, _WideningEmbedding), {})
    )
    return module


class RotaryTable(nn.Module):
    """Cosines and sines computed once for all positions: some kinds of RoPE depend on the longest text in the batch."""

    def __init__(
        self, original: nn.Module, max_positions: int, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self._original, self._max_positions = original, max_positions
        self._device, self._dtype = device, dtype

    def table(self, *layer_type: Any) -> tuple[Tensor, Tensor]:
        """The first call computes it on `device`. It is kept in buffers, which move with the module."""
        names = f"cosines{layer_type}", f"sines{layer_type}"
        if names[0] not in self._buffers:
            positions = torch.arange(self._max_positions, device=self._device)
            tables = self._original(torch.empty(0, device=self._device), positions[None], *layer_type)
            if not isinstance(tables, tuple) or len(tables) != 2:
                raise ConfigError("its rotary embedding does not give cosines and sines")
            for name, table in zip(names, tables, strict=True):
                self.register_buffer(name, table[0].to(self._dtype), persistent=False)
        return getattr(self, names[0]), getattr(self, names[1])

    def forward(self, _hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return tuple(nn.functional.embedding(position_ids, table) for table in self.table(*args, *kwargs.values()))


def is_rotary(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RotaryEmbedding")


def _check_experts(original: Any) -> None:
    """Some families clamp or norm inside an expert, which only large inputs may show."""
    gate_up, down = original.gate_up_proj[0], original.down_proj[0]
    probe = torch.linspace(-300, 500, gate_up.shape[1])[None]
    if hasattr(original, "act_fn") and gate_up.shape == (2 * down.shape[1], len(down)):
        with Widening():
            gate, up = nn.functional.linear(probe, gate_up).chunk(2, dim=-1)
            plain = nn.functional.linear(original.act_fn(gate) * up, down)
            expected = original(probe, torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1))
        if (plain - expected).norm() <= 1e-4 * expected.norm():
            return
    raise ConfigError("its experts are not plain gated MLPs")


class Experts(nn.Module):
    """A mixture of gated experts. A token's experts are summed in the order of their numbers."""

    WEIGHTS = frozenset({"gate_up_proj", "down_proj"})

    def __init__(self, original: Any, backend: Backend) -> None:
        super().__init__()
        _check_experts(original)
        self.gate_up = nn.ModuleList(backend.linear(weight, None) for weight in original.gate_up_proj)
        self.down = nn.ModuleList(backend.linear(weight, None) for weight in original.down_proj)
        self.activation = _replacement(original.act_fn, backend, 0) or original.act_fn

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            tokens, choices = torch.where(chosen == expert)
            gate, up = self.gate_up[expert](hidden[tokens]).chunk(2, dim=-1)
            result[tokens] += self.down[expert](self.activation(gate) * up) * weights[tokens, choices, None]
        return result

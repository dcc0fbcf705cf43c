"""Recurrent token mixers on a flat batch. An HF mixer is recognised by its parts, whatever its family."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from outrider.errors import ConfigError
from outrider.models.backend import Backend
from outrider.models.recurrence import Kind, Recurrence

Scan = Callable[[int, Tensor], Tensor]
_UNIT_EPSILON = 1e-6  # of the delta rule's scaling of keys and queries to length 1


class Scans:
    """A model's recurrences, and what runs them in the current pass."""

    def __init__(self) -> None:
        self.recurrences: list[Recurrence] = []
        self.run: Scan | None = None

    def add(self, recurrence: Recurrence) -> int:
        self.recurrences.append(recurrence)
        return len(self.recurrences) - 1

    def __call__(self, index: int, *parts: Tensor) -> Tensor:
        assert self.run
        return self.run(index, torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])


def _columns(num_channels: int, *parameters: Tensor) -> Tensor:
    """Lays parameters side by side, and repeats a head's for each of its channels."""
    columns = [part.detach().float().reshape(len(part), -1) for part in parameters]
    return torch.cat([part.repeat_interleave(num_channels // len(part), dim=0) for part in columns], dim=1)


def _decay_rates(original: Any) -> Tensor:
    return -original.A_log.double().exp()


class Mixer(nn.Module):
    """Its linear layers and plain norms stay in the HF mixer, and are swapped there like any others."""

    PARTS: tuple[str, ...]

    def __init__(self, original: Any, backend: Backend, scans: Scans) -> None:
        super().__init__()
        self.original: Any = original
        self.scans = scans
        self.silu = backend.activation("silu")
        [conv] = (child for child in original.children() if isinstance(child, nn.Conv1d))
        activation = getattr(original, "activation", None)
        if activation not in (None, "silu", "swish") or conv.groups != conv.in_channels or conv.dilation != (1,):
            raise ConfigError("its convolution is not depthwise and undilated, with SiLU or no activation")
        width = conv.in_channels
        parameters = _columns(width, torch.zeros(width) if conv.bias is None else conv.bias, conv.weight)
        kind: Kind = "conv_silu" if activation else "conv"
        self.conv = scans.add(Recurrence(kind, parameters, conv.kernel_size[0] - 1, width))

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.original.out_proj(self.mix(hidden_states[0]))[None]

    def mix(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


class GatedConvMixer(Mixer):
    PARTS = ("in_proj", "conv", "out_proj")

    def mix(self, hidden: Tensor) -> Tensor:
        gate_in, gate_out, x = self.original.in_proj(hidden).chunk(3, dim=1)
        return gate_out * self.scans(self.conv, gate_in * x)


class SelectiveMixer(Mixer):
    PARTS = ("in_proj", "conv1d", "x_proj", "dt_proj", "A_log", "D", "out_proj")

    def __init__(self, original: Any, backend: Backend, scans: Scans) -> None:
        super().__init__(original, backend, scans)
        width, depth = original.A_log.shape
        parameters = _columns(width, original.D, _decay_rates(original))
        self.scan = scans.add(Recurrence("selective", parameters, depth, 2 * (width + depth)))

    def mix(self, hidden: Tensor) -> Tensor:
        original, depth = self.original, self.original.ssm_state_size
        x, gate = original.in_proj(hidden).chunk(2, dim=1)
        x = self.scans(self.conv, x)
        step, b, c = original.x_proj(x).split([original.time_step_rank, depth, depth], dim=1)
        if hasattr(original, "dt_layernorm"):
            step, b, c = original.dt_layernorm(step), original.b_layernorm(b), original.c_layernorm(c)
        return self.scans(self.scan, x, original.dt_proj(step), b, c) * self.silu(gate)


class ScalarDecayMixer(Mixer):
    PARTS = ("in_proj", "conv1d", "dt_bias", "A_log", "D", "norm", "n_groups", "out_proj")

    def __init__(self, original: Any, backend: Backend, scans: Scans) -> None:
        super().__init__(original, backend, scans)
        width, norm = original.intermediate_size, original.norm
        self.widths = [width, original.conv_dim, original.num_heads]  # gate, convolved, step
        parameters = _columns(width, original.D, _decay_rates(original), original.dt_bias)
        recurrence = Recurrence(
            "scalar_decay",
            parameters,
            depth=original.ssm_state_size,
            input_width=sum(self.widths[1:]),
            num_heads=original.num_heads,
            num_groups=original.n_groups,
            step_limits=tuple(original.time_step_limit),
        )
        self.scan = scans.add(recurrence)
        group_size = getattr(norm, "group_size", width // original.n_groups)
        gains = norm.weight.split(group_size) if hasattr(norm, "weight") else ()
        self.group_norms = nn.ModuleList(backend.norm(gain, None, norm.variance_epsilon, False) for gain in gains)
        self.gates_last = getattr(norm, "norm_before_gate", False)

    def mix(self, hidden: Tensor) -> Tensor:
        original = self.original
        if hasattr(original, "mup_vector"):
            projected = original.in_proj(hidden * original.ssm_in_multiplier) * original.mup_vector[0]
        else:
            projected = original.in_proj(hidden)
        gate, x, step = projected.split(self.widths, dim=1)
        y, gate = self.scans(self.scan, self.scans(self.conv, x), step), self.silu(gate)
        return self._normalize(y) * gate if self.gates_last else self._normalize(y * gate)

    def _normalize(self, y: Tensor) -> Tensor:
        if not self.group_norms:
            return y
        groups = y.chunk(len(self.group_norms), dim=1)
        return torch.cat([norm(group) for norm, group in zip(self.group_norms, groups, strict=True)], dim=1)


class DeltaMixer(Mixer):
    PARTS = ("in_proj_qkvz", "in_proj_ba", "conv1d", "dt_bias", "A_log", "norm", "out_proj")

    def __init__(self, original: Any, backend: Backend, scans: Scans) -> None:
        super().__init__(original, backend, scans)
        depth, num_heads = original.head_k_dim, original.num_v_heads
        parameters = _columns(original.value_dim, _decay_rates(original), original.dt_bias)
        width = original.conv_dim + 2 * num_heads
        recurrence = Recurrence("delta", parameters, depth, width, num_heads=num_heads, num_groups=original.num_k_heads)
        self.scan = scans.add(recurrence)
        self.key_norm, self.query_norm = (
            backend.norm(torch.full((depth,), gain), None, _UNIT_EPSILON / depth, False)
            for gain in (depth**-0.5, 1 / depth)
        )
        self.head_norm = backend.norm(original.norm.weight, None, original.norm.variance_epsilon, False)

    def mix(self, hidden: Tensor) -> Tensor:
        original = self.original
        qkvz, ba = original.in_proj_qkvz(hidden[None]), original.in_proj_ba(hidden[None])
        parts = original.fix_query_key_value_ordering(qkvz, ba)
        q, k, v, gate, beta, step = (part[0].flatten(1) for part in parts)
        q, k, v = self.scans(self.conv, q, k, v).split([original.key_dim, original.key_dim, original.value_dim], dim=1)
        k, q = _by_head(self.key_norm, k, original.head_k_dim), _by_head(self.query_norm, q, original.head_k_dim)
        y = self.scans(self.scan, v, k, q, step, beta)
        return _by_head(self.head_norm, y, original.head_v_dim) * self.silu(gate)


def _by_head(norm: nn.Module, x: Tensor, head_size: int) -> Tensor:
    return norm(x.unflatten(1, (-1, head_size))).flatten(1)


def swap_mixers(parent: nn.Module, backend: Backend, scans: Scans) -> None:
    for name, child in parent.named_children():
        for kind in (GatedConvMixer, SelectiveMixer, ScalarDecayMixer, DeltaMixer):
            if all(hasattr(child, part) for part in kind.PARTS):
                setattr(parent, name, kind(child, backend, scans))
                break
        else:
            swap_mixers(child, backend, scans)

"""Cuts an HF model's linear layers down to one rank's shard, by transformers' own plan."""

import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn

from outrider.errors import ConfigError
from outrider.models.collectives import TPGroup
from outrider.models.swapping import linear_of

_BY_OUTPUTS = {"colwise", "colwise_gather_output"}
_BY_INPUTS = {"rowwise", "rowwise_split_input"}
_WHOLE = {"replicated_with_grad_allreduce"}


def read_plan(config: Any, tp_size: int) -> dict[str, str]:
    """Styles by the name of a layer, with `*` for numbers. Refuses a model that cannot be cut this many ways."""
    config = config.get_text_config()
    refusal = f"tensor_parallel_size is {tp_size}, but this {config.model_type} model"
    plan = getattr(config, "base_model_tp_plan", None)
    if not plan:
        raise ConfigError(f"{refusal} has no tensor-parallel plan in transformers")
    if unknown := set(plan.values()) - _BY_OUTPUTS - _BY_INPUTS - _WHOLE:
        raise ConfigError(f"{refusal} has a plan with {' and '.join(sorted(unknown))}, which Outrider lacks")
    for name in ("num_attention_heads", "num_key_value_heads"):
        if (count := getattr(config, name, None)) and count % tp_size:
            raise ConfigError(f"{refusal} has {name} = {count}, which is not a multiple of it")
    return {name: style for name, style in plan.items() if style not in _WHOLE}


def shard_model(model: Any, group: TPGroup) -> None:
    """Attention infers its number of heads from the widths, so it needs no change."""
    plan, decoder = read_plan(model.config, group.size), model.get_decoder()
    styles = {name: plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)) for name, _ in decoder.named_modules()}
    if not any(styles.values()):
        raise ConfigError("its tensor-parallel plan names none of its layers")
    for name, style in styles.items():
        if style:
            layer = decoder.get_submodule(name)
            if not isinstance(layer, nn.Linear):
                raise ConfigError(f"its tensor-parallel plan splits {name}, which is not a linear layer")
            cut = _cut_outputs if style in _BY_OUTPUTS else _cut_inputs
            decoder.set_submodule(name, cut(layer, style, group))


def _parts(width: int, tp_size: int) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(width * rank // tp_size for rank in range(tp_size + 1))]


def _cut_outputs(layer: nn.Linear, style: str, group: TPGroup) -> nn.Module:
    parts = _parts(layer.out_features, group.size)
    own = parts[group.rank]
    part = linear_of(layer.weight[own], None if layer.bias is None else layer.bias[own])
    return part if style == "colwise" else _Joined(part, [each.stop - each.start for each in parts], group)


def _cut_inputs(layer: nn.Linear, style: str, group: TPGroup) -> nn.Module:
    own = _parts(layer.in_features, group.size)[group.rank]
    part = linear_of(layer.weight[:, own], layer.bias if group.rank == 0 else None)
    return _Summed(part, slice(None) if style == "rowwise" else own, group)


class _Joined(nn.Module):
    """Every rank gets all outputs."""

    def __init__(self, part: nn.Module, widths: list[int], group: TPGroup) -> None:
        super().__init__()
        self.part = part
        self._widths = widths
        self._group = group

    def forward(self, x: Tensor) -> Tensor:
        own = self.part(x)
        parts = self._group.gather(nn.functional.pad(own, (0, max(self._widths) - own.shape[-1])))
        return torch.cat([part[..., :width] for part, width in zip(parts, self._widths, strict=True)], dim=-1)


class _Summed(nn.Module):
    """Every rank gets the sum of all ranks' partial matmuls."""

    def __init__(self, part: nn.Module, inputs: slice, group: TPGroup) -> None:
        super().__init__()
        self.part = part
        self._inputs = inputs
        self._group = group

    def forward(self, x: Tensor) -> Tensor:
        return self._group.sum(self.part(x[..., self._inputs]))

"""Loads a model onto its device, unless it needs something that the device's family lacks.

Most imports are inside functions: torch takes seconds and hundreds of megabytes, which most roles never need.
"""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from outrider.devices import FAMILIES
from outrider.devices.family import Feature
from outrider.drafters.spec import DrafterSpec
from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.base import Runner
    from outrider.models.draft_head import DraftHead, HeadRunner


def load_runner(spec: ModelSpec) -> "Runner":
    from outrider.executor.tensor_parallel import TensorParallelRunner
    from outrider.models.loading import read_config
    from outrider.models.refusals import refusing
    from outrider.models.traits import ATTENTION_LAYERS, RECURRENT_LAYERS, ModelTraits

    config, family = read_config(spec), FAMILIES[spec.device]
    traits = ModelTraits(config)
    if spec.is_drafter:  # it may leave long requests without drafts
        fitted = spec.max_model_len and min(spec.max_model_len, traits.longest_context)
        spec = replace(spec, max_model_len=fitted, cache_must_hold_context=False)
    if family.max_default_context and not spec.max_model_len:
        spec = replace(spec, max_model_len=min(traits.default_context, family.max_default_context))
    with refusing(spec, config):
        require(spec.device, Feature.TENSOR_PARALLEL, spec.tp_size > 1)
        require(spec.device, Feature.HIDDEN_STATES, bool(spec.aux_layer_ids))
        require(spec.device, Feature.INT8, bool(spec.quantization) and not spec.is_drafter)
        require(spec.device, Feature.RECURRENT, traits.is_recurrent)
        require(spec.device, Feature.EXPERTS, traits.has_experts)
        if Feature.SLIDING_WINDOW in family.lacks and (window := traits.sliding_window):
            is_short = window < (spec.max_model_len or traits.default_context)
            require(spec.device, Feature.SLIDING_WINDOW, is_short, advice=f". Set max_model_len to {window}")
        traits.check_layer_types(ATTENTION_LAYERS | RECURRENT_LAYERS)
    if spec.tp_size > 1:
        return TensorParallelRunner(spec, config, *family.prepare_rank(spec, config))
    return family.create_runner(spec, config)


def load_target_runner(spec: ModelSpec, drafter: DrafterSpec | None) -> "Runner":
    """It keeps the hidden states that the drafter reads. A client cannot tell which: that takes torch."""
    from outrider.drafters.learned.loading import find_aux_layer_ids

    return load_runner(replace(spec, aux_layer_ids=find_aux_layer_ids(drafter) if drafter else ()))


def load_head_runner(spec: ModelSpec, head: "DraftHead", target_config: Any) -> "HeadRunner":
    require(spec.device, Feature.HIDDEN_STATES, is_needed=True)
    return FAMILIES[spec.device].create_head_runner(spec, head, target_config)


def require(device: str, feature: Feature, is_needed: bool, advice: str = "") -> None:
    if is_needed and feature in FAMILIES[device].lacks:
        raise ConfigError(f"the device {device} does not support {feature}{advice}")

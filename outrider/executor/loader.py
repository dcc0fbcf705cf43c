"""Loads a model onto its device. A family's folder has either a backend for `ModelRunner`, or a runner of its own."""

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from outrider import devices
from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.base import Runner
    from outrider.models.collectives import TPGroup
    from outrider.models.draft_head import DraftHead, HeadRunner


def load_runner(spec: ModelSpec) -> "Runner":
    """For a drafter, a `max_model_len` beyond the model's own is lowered to it and is no error."""
    # Imported here because torch takes seconds and hundreds of megabytes, which most roles never need.
    from outrider.executor.tensor_parallel import TensorParallelRunner
    from outrider.models.loading import read_config, within_own_context
    from outrider.models.runner import ModelRunner

    if spec.aux_layer_ids:
        _check_hidden_states(spec, "give")
    config = read_config(spec)
    spec = within_own_context(spec, config) if spec.is_drafter else spec
    if spec.tp_size > 1 and "tensor_parallel_size" not in devices.FAMILIES[spec.device].lacks:
        return TensorParallelRunner(spec, config, *prepare_rank(spec, config))
    if own := _own_runner(spec):
        return own.create(spec, config)
    return ModelRunner(spec, config, devices.load_backend(spec, config))


def load_head_runner(spec: ModelSpec, head: "DraftHead", target_config: Any) -> "HeadRunner":
    from outrider.models.draft_head import BackendHeadRunner

    _check_hidden_states(spec, "take")
    if own := _own_runner(spec):
        return own.create_head(spec, head)
    return BackendHeadRunner(spec, head, devices.load_backend(spec, target_config))


def prepare_rank(spec: ModelSpec, config: Any) -> tuple[str, Callable[["TPGroup"], "Runner"]]:
    """Checks the device. Gives the name of its collectives, and what loads a shard that has joined its group."""
    from outrider.models.runner import ModelRunner

    if own := _own_runner(spec):
        return own.prepare_rank(spec, config)
    backend = devices.load_backend(spec, config)
    return backend.collectives, functools.partial(ModelRunner, spec, config, backend)


def _check_hidden_states(spec: ModelSpec, verb: str) -> None:
    if "hidden states" in devices.FAMILIES[spec.device].lacks:
        raise ConfigError(f"the device {spec.device} cannot {verb} hidden states, which a learned drafter needs")


def _own_runner(spec: ModelSpec) -> ModuleType | None:
    name = f"{devices.__name__}.{spec.device}.runner"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None

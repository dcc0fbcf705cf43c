"""Loads a model onto its device."""

import importlib.util
from typing import TYPE_CHECKING

from outrider import devices
from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.base import Runner


def load_runner(spec: ModelSpec, fit_context: bool = False) -> "Runner":
    """`fit_context` is for a drafter: a `max_model_len` beyond the model's own is lowered to it and is no error.

    A family's folder has either a backend for `ModelRunner`, or a runner of its own.
    """
    # Imported here because torch takes seconds and hundreds of megabytes, which most roles never need.
    from outrider.actors.shards.leader import LeadingRunner
    from outrider.models.loading import read_config, within_own_context
    from outrider.models.runner import ModelRunner

    config = read_config(spec)
    spec = within_own_context(spec, config) if fit_context else spec
    if importlib.util.find_spec(own := f"{devices.__name__}.{spec.device}.runner"):
        return importlib.import_module(own).create(spec, config, is_drafter=fit_context)
    runner_class = LeadingRunner if spec.num_shards > 1 else ModelRunner
    return runner_class(spec, config, devices.load_backend(spec, config))

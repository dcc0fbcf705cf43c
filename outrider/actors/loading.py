"""Loads a model onto its device."""

from typing import TYPE_CHECKING

from outrider.devices import load_backend
from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.runner import ModelRunner


def load_runner(spec: ModelSpec, fit_context: bool = False) -> "ModelRunner":
    """With `fit_context`, a `max_model_len` beyond the model's own is lowered to it and is no error."""
    # Imported here because torch takes seconds and hundreds of megabytes, which most roles never need.
    from outrider.actors.shards.leader import LeadingRunner
    from outrider.models.loading import read_config, within_own_context
    from outrider.models.runner import ModelRunner

    config = read_config(spec)
    runner_class = LeadingRunner if spec.num_shards > 1 else ModelRunner
    return runner_class(within_own_context(spec, config) if fit_context else spec, config, load_backend(spec, config))

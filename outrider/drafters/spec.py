"""The methods' names, and what drafters are built from. It imports no drafter, so that a client stays light."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.base import Runner
    from outrider.models.draft_head import DraftHead, HeadRunner

LOOKUP_METHODS = ("ngram", "suffix")
# Each has a file in `learned`. The first that recognizes a checkpoint gets it.
LEARNED_METHODS = ("medusa", "mlp_speculator", "eagle3", "eagle")
MODEL_METHODS = ("draft_model", *LEARNED_METHODS)

LoadModel = Callable[[ModelSpec], "Runner"]
LoadHead = Callable[[ModelSpec, "DraftHead", Any], "HeadRunner"]  # the last argument is the target's HF config


class DrafterSpec(msgspec.Struct, frozen=True):
    method: str | None  # None: lookup, mixed with the model if there is one
    model: ModelSpec | None
    prompt_lookup_min: int
    prompt_lookup_max: int
    target: ModelSpec
    drafters: list[Any] | None = None  # made by the caller, in place of the method's

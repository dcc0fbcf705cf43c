"""Which drafters a speculative config stands for."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.drafters.base import Drafter
    from outrider.models.base import Runner
    from outrider.models.draft_head import DraftHead, HeadRunner

# The modules whose `create` makes each method's drafters.
LOOKUP_METHODS = {"ngram": ["ngram"], "suffix": ["ngram", "suffix"]}
# Each has a file in `learned`. The first that recognizes a checkpoint gets it.
LEARNED_METHODS = ("medusa", "mlp_speculator", "eagle3", "eagle")
MODEL_METHODS = ("draft_model", *LEARNED_METHODS)

LoadModel = Callable[[ModelSpec], "Runner"]
LoadHead = Callable[[ModelSpec, "DraftHead", Any], "HeadRunner"]  # with the target's config


class DrafterSpec(msgspec.Struct, frozen=True):
    method: str | None = None  # None: the model, if there is one, mixed with lookup
    model: ModelSpec | None = None
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 32
    target: ModelSpec | None = None
    drafters: list[Any] | None = None  # made by the caller, in place of the method's


def create_drafters(spec: DrafterSpec, load_model: LoadModel, load_head: LoadHead) -> list["Drafter"]:
    if spec.drafters:
        return spec.drafters
    names, drafters = [*LOOKUP_METHODS.get(spec.method or "suffix", ()), "grammar"], []
    if spec.model:
        from outrider.drafters.learned import drafter, loading  # lookup alone needs no torch

        if method := loading.find_method(spec):
            drafters.append(drafter.create(method, spec, load_head))
        else:
            names.insert(0, "draft_model")
    return drafters + [importlib.import_module(f"{__package__}.{name}").create(spec, load_model) for name in names]

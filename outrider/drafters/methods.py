"""Which drafters a speculative config stands for."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.drafters.base import Drafter
    from outrider.models.base import Runner

# The modules whose `create` makes each method's drafters.
LOOKUP_METHODS = {"ngram": ["ngram"], "suffix": ["ngram", "suffix"]}
MODEL_METHODS = {"draft_model": ["draft_model"]}

LoadModel = Callable[[ModelSpec], "Runner"]


class DrafterSpec(msgspec.Struct, frozen=True):
    method: str | None = None  # None: the model, if there is one, mixed with lookup
    model: ModelSpec | None = None
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 16


def create_drafters(spec: DrafterSpec, load_model: LoadModel) -> list["Drafter"]:
    if spec.method:
        names = (LOOKUP_METHODS | MODEL_METHODS)[spec.method]
    else:
        names = (MODEL_METHODS["draft_model"] if spec.model else []) + LOOKUP_METHODS["suffix"]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in [*names, "forced"]]
    return [module.create(spec, load_model) for module in modules]

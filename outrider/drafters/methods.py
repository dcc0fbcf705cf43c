"""Builds the drafters that a speculative config stands for."""

from outrider.drafters.base import Drafter
from outrider.drafters.grammar import GrammarDrafter
from outrider.drafters.ngram import NgramDrafter
from outrider.drafters.spec import DrafterSpec, LoadHead, LoadModel
from outrider.drafters.suffix import SuffixDrafter


def create_drafters(spec: DrafterSpec, load_model: LoadModel, load_head: LoadHead) -> list[Drafter]:
    """A named method runs alone, except that `suffix` includes `ngram`. The grammar drafter is always there."""
    if spec.drafters:
        return spec.drafters
    drafters: list[Drafter] = []
    if spec.model:
        from outrider.drafters.draft_model import DraftModel  # imported here, as lookup alone needs no torch
        from outrider.drafters.learned import drafter, loading

        method = loading.find_method(spec)
        drafters.append(drafter.create(method, spec, load_head) if method else DraftModel(load_model(spec.model)))
    if spec.method in (None, "ngram", "suffix"):
        drafters.append(NgramDrafter(spec.prompt_lookup_min, spec.prompt_lookup_max))
    if spec.method in (None, "suffix"):
        drafters.append(SuffixDrafter(spec.prompt_lookup_min, spec.prompt_lookup_max))
    return [*drafters, GrammarDrafter()]

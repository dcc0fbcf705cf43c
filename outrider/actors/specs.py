"""What the scorer is built from. Apart from the role itself, so that a client need not import its kernels."""

import msgspec

from outrider.drafters.spec import DrafterSpec
from outrider.models.checkpoint import ModelSpec


class ScorerSpec(msgspec.Struct, frozen=True):
    model: ModelSpec
    logprobs_mode: str = "raw_logprobs"
    measures_passes: bool = True  # only the draft budget needs to know their cost
    drafter: DrafterSpec | None = None  # if it has a checkpoint, which may ask for hidden states

"""Guesses from a drafter's logits, under the request's own sampling options and noise."""

import math
import random
from collections.abc import Sequence

from outrider.drafters.base import DraftRequestState, DraftToken, Path
from outrider.protocol.draft import Support
from outrider.sampling.processors import SamplingContext
from outrider.sampling.sample import Logits, SamplerOutput, SamplingMetadata, sample

_NUM_GUESSES = 6
_NUM_RIVALS = 8  # tokens that a confidence is measured against
_SUPPORT_SIZE = 32
_RATIO_CONFIDENCE = 0.7  # a constant, so that planning cannot depend on what was drawn

_random = random.Random()


def propose_from_logits(
    places: Sequence[tuple[DraftRequestState, Path]], logits: Logits, vocab_size: int | None
) -> list[list[DraftToken]]:
    """`logits` has a row for each place. `vocab_size` is the target's, if theirs may differ."""
    metadata = []
    for index, (request, path) in enumerate(places):
        row, by_ratio = SamplingContext(request, path, request.mask_after(path)), request.sampling.by_ratio
        metadata.append(SamplingMetadata(index, row, _SUPPORT_SIZE if by_ratio else _NUM_RIVALS, noisy=not by_ratio))
    outputs = sample(logits, metadata, vocab_size)
    return [_guesses(request, outputs(index)) for index, (request, _) in enumerate(places)]


def _guesses(request: DraftRequestState, found: SamplerOutput) -> list[DraftToken]:
    tokens, values = found.top_tokens, found.top_scores
    if request.sampling.by_ratio:
        probs = _softmax(values, 1.0)
        return [DraftToken(_random.choices(tokens, probs)[0], _RATIO_CONFIDENCE, Support(tokens, probs))]
    confidences = _softmax(values, request.sampling.temperature or 1.0)  # the target's logits differ by about one
    return list(map(DraftToken, tokens[:_NUM_GUESSES], confidences))


def _softmax(falling_values: list[float], sharpness: float) -> list[float]:
    weights = [math.exp((value - falling_values[0]) * sharpness) for value in falling_values]
    total = sum(weights)
    return [weight / total for weight in weights]

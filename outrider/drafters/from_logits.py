"""Draft tokens from a drafter's logits, under the request's own sampling options and noise."""

import math
import random
from collections.abc import Sequence

from outrider.drafters.base import DraftRequestState, DraftToken, Path
from outrider.protocol.draft import Support
from outrider.sampling.processors import SamplingContext
from outrider.sampling.sample import Logits, SamplerOutput, SamplingMetadata, sample

_NUM_PROPOSED = 6
_NUM_COMPARED = 8  # top tokens over which confidences sum to 1
_SUPPORT_SIZE = 32
_RATIO_CONFIDENCE = 0.7  # a constant, so that planning cannot depend on what was sampled

_random = random.Random()


def propose_from_logits(
    nodes: Sequence[tuple[DraftRequestState, Path]], logits: Logits, vocab_size: int | None
) -> list[list[DraftToken]]:
    """`logits` has a row for each node. `vocab_size` is the target's, if theirs may differ."""
    metadata = []
    for index, (request, path) in enumerate(nodes):
        context, by_ratio = SamplingContext(request, path, request.mask_after(path)), request.sampling.by_ratio
        num_top_tokens = _SUPPORT_SIZE if by_ratio else _NUM_COMPARED
        metadata.append(SamplingMetadata(index, context, num_top_tokens=num_top_tokens, noisy=not by_ratio))
    outputs = sample(logits, metadata, vocab_size)
    return [_draft_tokens(request, outputs(index)) for index, (request, _) in enumerate(nodes)]


def _draft_tokens(request: DraftRequestState, output: SamplerOutput) -> list[DraftToken]:
    tokens, scores = output.top_tokens, output.top_scores
    if request.sampling.by_ratio:
        probs = _softmax(scores, 1.0)
        return [DraftToken(_random.choices(tokens, probs)[0], _RATIO_CONFIDENCE, Support(tokens, probs))]
    # Undo the temperature: the target's raw logits differ from the drafter's by about 1, whatever it is.
    confidences = _softmax(scores, request.sampling.temperature or 1.0)
    return list(map(DraftToken, tokens[:_NUM_PROPOSED], confidences))


def _softmax(sorted_scores: list[float], sharpness: float) -> list[float]:
    weights = [math.exp((score - sorted_scores[0]) * sharpness) for score in sorted_scores]
    total = sum(weights)
    return [weight / total for weight in weights]

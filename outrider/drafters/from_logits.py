"""Guesses from a drafter's logits, under the request's own sampling options and noise."""

import math
import random

import numpy as np

from outrider.drafters.base import DraftStream, Guess, Path
from outrider.models.logits import Row
from outrider.models.noise import leaders
from outrider.sched.draft import Support

_NUM_GUESSES = 4
_NUM_RIVALS = 8  # tokens that a confidence is measured against
_SUPPORT_SIZE = 32
# The usual gap between a drafter's logits and its target's, which is what lets a runner-up win.
_DISAGREEMENT = 0.7
_RATIO_CONFIDENCE = 0.7  # a constant, so that planning cannot depend on what was drawn

_random = random.Random()


def guesses_from_logits(stream: DraftStream, path: Path, logits: np.ndarray) -> list[Guess]:
    row = Row(stream, path, stream.mask_after(path))
    scores = row.scores(logits)
    if stream.sampling.by_ratio:
        tokens, values = leaders(scores, _SUPPORT_SIZE)
        probs = _softmax(values, 1.0)
        return [Guess(_random.choices(tokens, probs)[0], _RATIO_CONFIDENCE, Support(tokens, probs))]
    tokens, values = row.leaders(scores, _NUM_RIVALS)
    confidences = _softmax(values, (stream.sampling.temperature or 1.0) / _DISAGREEMENT)
    return list(map(Guess, tokens[:_NUM_GUESSES], confidences))


def _softmax(falling_values: list[float], sharpness: float) -> list[float]:
    weights = [math.exp((value - falling_values[0]) * sharpness) for value in falling_values]
    total = sum(weights)
    return [weight / total for weight in weights]

"""Guesses from a drafter's logits, under the request's own sampling options and noise."""

import math
import random
from collections.abc import Sequence

from outrider.drafters.base import DraftStream, Guess, Path
from outrider.models.logits import Row
from outrider.models.reduction import Answer, Logits, Question, answer
from outrider.sched.draft import Support

_NUM_GUESSES = 6
_NUM_RIVALS = 8  # tokens that a confidence is measured against
_SUPPORT_SIZE = 32
_RATIO_CONFIDENCE = 0.7  # a constant, so that planning cannot depend on what was drawn

_random = random.Random()


def guesses_from_logits(
    places: Sequence[tuple[DraftStream, Path]], logits: Logits, vocab_size: int | None
) -> list[list[Guess]]:
    """`logits` has a row for each place. `vocab_size` is the target's, if theirs may differ."""
    questions = []
    for index, (stream, path) in enumerate(places):
        row, by_ratio = Row(stream, path, stream.mask_after(path)), stream.sampling.by_ratio
        questions.append(Question(index, row, _SUPPORT_SIZE if by_ratio else _NUM_RIVALS, noisy=not by_ratio))
    answers = answer(logits, questions, vocab_size)
    return [_guesses(stream, answers(index)) for index, (stream, _) in enumerate(places)]


def _guesses(stream: DraftStream, found: Answer) -> list[Guess]:
    tokens, values = found.picks, found.pick_scores
    if stream.sampling.by_ratio:
        probs = _softmax(values, 1.0)
        return [Guess(_random.choices(tokens, probs)[0], _RATIO_CONFIDENCE, Support(tokens, probs))]
    confidences = _softmax(values, stream.sampling.temperature or 1.0)  # the target's logits differ by about one
    return list(map(Guess, tokens[:_NUM_GUESSES], confidences))


def _softmax(falling_values: list[float], sharpness: float) -> list[float]:
    weights = [math.exp((value - falling_values[0]) * sharpness) for value in falling_values]
    total = sum(weights)
    return [weight / total for weight in weights]

"""Learns how often a guess is right, from which drafters made it and how sure they were.

The guesses at one place share a softmax with "none of them". Each drafter adds to the score of a guess that it made:
a bias, and a multiple of the log odds that it claims. Both are learned as replies go on.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outrider.drafters.base import Guess

_LOOKUP_SLOPE_BESIDE_MODEL = 0.3  # a model has read the same text, so a lookup tells little more
_BIAS_EVIDENCE, _SLOPE_EVIDENCE = 0.7, 200.0  # how firmly the starting weights are held
_MEMORY = 0.995
_MIN_ODDS = 1e-3


@dataclass(slots=True, eq=False)
class _Weight:
    value: float
    prior_evidence: float
    evidence: float = 0.0

    def learn(self, gradient: float, curvature: float) -> None:
        """A Newton step: large while little is known, so that a useless drafter is exposed in a few steps."""
        self.evidence = _MEMORY * self.evidence + curvature
        self.value += gradient / (self.prior_evidence + self.evidence)


class Estimate(NamedTuple):
    """Of the guesses at one place, by token."""

    hit_rates: dict[int, float]  # how often such a guess is right if its parent is
    inputs: list[tuple[_Weight, dict[int, float]]]  # what each weight was multiplied by

    def learn(self, right_token: int) -> None:
        for weight, inputs in self.inputs:
            mean = sum(self.hit_rates[token] * value for token, value in inputs.items())
            mean_square = sum(self.hit_rates[token] * value**2 for token, value in inputs.items())
            weight.learn(gradient=inputs.get(right_token, 0.0) - mean, curvature=mean_square - mean**2)


class Calibration:
    def __init__(self, model: int | None) -> None:
        """`model` is the number of the costly drafter."""
        self._model = model
        self._weights: dict[tuple[int, bool], tuple[_Weight, _Weight]] = {}

    @property
    def trust(self) -> float:
        """What the model's claimed odds are multiplied by."""
        assert self._model is not None
        return math.exp(self._weights_of(self._model, has_model=True)[0].value)

    def estimate(self, guesses_by_drafter: Mapping[int, list[Guess]]) -> Estimate:
        has_model = self._model in guesses_by_drafter
        scores: dict[int, float] = defaultdict(float)
        inputs = []
        for drafter, guesses in guesses_by_drafter.items():
            bias, slope = self._weights_of(drafter, has_model)
            rest = max(1 - sum(guess.confidence for guess in guesses), _MIN_ODDS)
            log_odds = {guess.token: math.log(guess.confidence / rest + _MIN_ODDS) for guess in guesses}
            inputs += [(bias, dict.fromkeys(log_odds, 1.0)), (slope, log_odds)]
            for token, value in log_odds.items():
                scores[token] += bias.value + slope.value * value
        odds = {token: math.exp(min(score, 30.0)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return Estimate({token: value / total for token, value in odds.items()}, inputs)

    def _weights_of(self, drafter: int, has_model: bool) -> tuple[_Weight, _Weight]:
        if (drafter, has_model) not in self._weights:
            slope = _LOOKUP_SLOPE_BESIDE_MODEL if has_model and drafter != self._model else 1.0
            self._weights[drafter, has_model] = _Weight(0.0, _BIAS_EVIDENCE), _Weight(slope, _SLOPE_EVIDENCE)
        return self._weights[drafter, has_model]

"""Learns how often a guess is right, from which drafters made it and how sure they were.

The guesses at one place share a softmax with "none of them". Each drafter adds to the score of a guess that it made:
a bias, and a multiple of the log odds that it claims. Both are learned as replies go on.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from outrider.drafters.base import DraftToken

_LOOKUP_SLOPE_BESIDE_MODEL = 0.3  # a model has read the same text, so a lookup tells little more
_BIAS_EVIDENCE, _SLOPE_EVIDENCE = 0.7, 200.0  # how firmly the starting weights are held
_MEMORY = 0.995
_DOUBT = 1e-3  # no claim is taken as surer than this, either way
_MAX_SCORE = 30.0  # so that no hit rate rounds to one

Guesses = dict[int, list[DraftToken]]  # at one place, by drafter


@dataclass(slots=True)
class _Weight:
    value: float
    prior_evidence: float
    evidence: float = 0.0

    def learn(self, gradient: float, curvature: float) -> None:
        """A Newton step: large while little is known, so that a useless drafter is exposed in a few steps."""
        self.evidence = _MEMORY * self.evidence + curvature
        self.value += gradient / (self.prior_evidence + self.evidence)


_Term = tuple[_Weight, dict[int, float]]  # and what it is multiplied by, for each token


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

    def hit_rates(self, guesses: Guesses) -> dict[int, float]:
        """By token: how often such a guess is right if its parent is."""
        return _softmax(self._terms(guesses))

    def learn(self, guesses: Guesses, right_token: int) -> None:
        """From the current weights, not those that chose the guesses: a batch of stale steps would overshoot."""
        terms = self._terms(guesses)
        rates = _softmax(terms)
        for weight, inputs in terms:
            mean = sum(rates[token] * value for token, value in inputs.items())
            mean_square = sum(rates[token] * value**2 for token, value in inputs.items())
            weight.learn(gradient=inputs.get(right_token, 0.0) - mean, curvature=mean_square - mean**2)

    def _terms(self, guesses: Guesses) -> list[_Term]:
        terms = []
        for drafter, made in guesses.items():
            bias, slope = self._weights_of(drafter, has_model=self._model in guesses)
            rest = max(1 - sum(guess.confidence for guess in made), _DOUBT)
            log_odds = {guess.token: math.log(guess.confidence / rest + _DOUBT) for guess in made}
            terms += [(bias, dict.fromkeys(log_odds, 1.0)), (slope, log_odds)]
        return terms

    def _weights_of(self, drafter: int, has_model: bool) -> tuple[_Weight, _Weight]:
        if (drafter, has_model) not in self._weights:
            slope = _LOOKUP_SLOPE_BESIDE_MODEL if has_model and drafter != self._model else 1.0
            self._weights[drafter, has_model] = _Weight(0.0, _BIAS_EVIDENCE), _Weight(slope, _SLOPE_EVIDENCE)
        return self._weights[drafter, has_model]


def _softmax(terms: list[_Term]) -> dict[int, float]:
    scores: dict[int, float] = defaultdict(float)
    for weight, inputs in terms:
        for token, value in inputs.items():
            scores[token] += weight.value * value
    odds = {token: math.exp(min(score, _MAX_SCORE)) for token, score in scores.items()}
    total = 1 + sum(odds.values())
    return {token: value / total for token, value in odds.items()}

"""Turns the drafters' confidences into acceptance rates, by a logistic regression that learns as replies go on.

The children of a node share a softmax with "all are rejected". Each drafter adds to the score of a token that it
proposed: a bias, and a slope times the log odds of its confidence.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from outrider.drafters.base import DraftToken

_LOOKUP_SLOPE_BESIDE_MODEL = 0.3  # the model has seen the same text, so a lookup tells little more
_BIAS_EVIDENCE, _SLOPE_EVIDENCE = 0.7, 200.0  # how firmly the starting weights are held
_EVIDENCE_DECAY = 0.995
_EPSILON = 1e-3  # no confidence is taken as nearer than this to 0 or 1
_MAX_SCORE = 30.0  # so that no acceptance rate rounds to one

Proposals = dict[int, list[DraftToken]]  # for the children of one node, by the drafter's index


@dataclass(slots=True)
class _Weight:
    value: float
    prior_evidence: float
    evidence: float = 0.0

    def learn(self, gradient: float, curvature: float) -> None:
        """A Newton step: large while little is known, so that a useless drafter is exposed in a few steps."""
        self.evidence = _EVIDENCE_DECAY * self.evidence + curvature
        self.value += gradient / (self.prior_evidence + self.evidence)


_Term = tuple[_Weight, dict[int, float]]  # and what it is multiplied by, for each token


class Calibration:
    def __init__(self, model_source: int | None) -> None:
        self.model_source = model_source  # the index of the drafter that is a model
        self._weights: dict[tuple[int, bool], tuple[_Weight, _Weight]] = {}

    @property
    def model_odds_factor(self) -> float:
        """What the odds of the model's confidences are multiplied by: above 1 if it does better than it claims."""
        assert self.model_source is not None
        return math.exp(self._weights_of(self.model_source, has_model=True)[0].value)

    def acceptance_rates(self, proposals: Proposals) -> dict[int, float]:
        """By token: the probability that it is accepted if its parent is."""
        return _softmax(self._terms(proposals))

    def learn(self, proposals: Proposals, committed_token: int) -> None:
        """From the current weights, not those that chose the draft: a batch of stale steps would overshoot."""
        terms = self._terms(proposals)
        rates = _softmax(terms)
        for weight, inputs in terms:
            mean = sum(rates[token] * value for token, value in inputs.items())
            mean_square = sum(rates[token] * value**2 for token, value in inputs.items())
            weight.learn(gradient=inputs.get(committed_token, 0.0) - mean, curvature=mean_square - mean**2)

    def _terms(self, proposals: Proposals) -> list[_Term]:
        terms = []
        for source, proposal in proposals.items():
            bias, slope = self._weights_of(source, has_model=self.model_source in proposals)
            rest = max(1 - sum(each.confidence for each in proposal), _EPSILON)
            log_odds = {each.token: math.log(each.confidence / rest + _EPSILON) for each in proposal}
            terms += [(bias, dict.fromkeys(log_odds, 1.0)), (slope, log_odds)]
        return terms

    def _weights_of(self, source: int, has_model: bool) -> tuple[_Weight, _Weight]:
        if (source, has_model) not in self._weights:
            slope = _LOOKUP_SLOPE_BESIDE_MODEL if has_model and source != self.model_source else 1.0
            self._weights[source, has_model] = _Weight(0.0, _BIAS_EVIDENCE), _Weight(slope, _SLOPE_EVIDENCE)
        return self._weights[source, has_model]


def _softmax(terms: list[_Term]) -> dict[int, float]:
    scores: dict[int, float] = defaultdict(float)
    for weight, inputs in terms:
        for token, value in inputs.items():
            scores[token] += weight.value * value
    odds = {token: math.exp(min(score, _MAX_SCORE)) for token, score in scores.items()}
    total = 1 + sum(odds.values())
    return {token: value / total for token, value in odds.items()}

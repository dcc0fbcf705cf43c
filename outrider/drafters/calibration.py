"""Learns how often a guess is right, from which drafters made it and how sure they were."""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

_BIN_EDGES = (0.01, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
_PRIOR_WEIGHT = 6.0  # in outcomes
_MEMORY = 0.995


class Estimate(NamedTuple):
    hit_rate: float  # how often such a guess is right if its parent is
    prior: float
    kind: tuple[int, ...]


@dataclass(slots=True)
class _Outcomes:
    count: float = 0.0
    hits: float = 0.0
    expected_hits: float = 0.0

    def add(self, hit: bool, expected: float) -> None:
        self.count = _MEMORY * self.count + 1
        self.hits = _MEMORY * self.hits + hit
        self.expected_hits = _MEMORY * self.expected_hits + expected


class Calibration:
    def __init__(self, num_drafters: int) -> None:
        self._by_kind: dict[tuple[int, ...], _Outcomes] = defaultdict(_Outcomes)
        self._by_drafter = [_Outcomes() for _ in range(num_drafters)]

    def trust(self, drafter: int) -> float:
        """The share of its claimed hits that a drafter gets. It exposes a useless one in a few steps."""
        outcomes = self._by_drafter[drafter]
        return min(1.0, (outcomes.hits + 1) / (outcomes.expected_hits + 1))

    def estimate(self, confidences: dict[int, float], doubt: float) -> Estimate:
        """`confidences` is by drafter. `doubt` is how sure the other drafters are of other tokens."""
        miss = 1.0
        for drafter, confidence in confidences.items():
            miss *= 1 - confidence * self.trust(drafter)
        prior = (1 - miss) * (1 - doubt) / (1 - (1 - miss) * doubt + 1e-9)
        bins = (bisect.bisect(_BIN_EDGES, confidences.get(drafter, 0.0)) for drafter in range(len(self._by_drafter)))
        kind = (int(3 * doubt), *bins)
        outcomes = self._by_kind[kind]
        hit_rate = prior + (outcomes.hits - outcomes.expected_hits) / (outcomes.count + _PRIOR_WEIGHT)
        return Estimate(min(max(hit_rate, 0.0), 0.99), prior, kind)

    def learn(self, estimates: list[Estimate], confidences: dict[int, float], hit: bool) -> None:
        for estimate in estimates:
            self._by_kind[estimate.kind].add(hit, estimate.prior)
        for drafter, confidence in confidences.items():
            self._by_drafter[drafter].add(hit, confidence)

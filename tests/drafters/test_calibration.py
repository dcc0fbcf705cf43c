"""Acceptance rates, against made-up drafters whose true rates are known."""

import random

import pytest

from outrider.drafters.base import DraftToken
from outrider.drafters.tree.calibration import Calibration

MODEL, LOOKUP = 0, 1


def test_an_untried_drafter_is_taken_at_its_word():
    rates = Calibration(MODEL).acceptance_rates({MODEL: [DraftToken(7, 0.6), DraftToken(8, 0.3)]})
    assert rates == pytest.approx({7: 0.6, 8: 0.3}, abs=0.01)


def test_agreement_raises_a_rate_and_a_rival_lowers_it():
    def rate(lookups):
        return Calibration(MODEL).acceptance_rates({MODEL: [DraftToken(7, 0.6)]} | lookups)[7]

    assert rate({LOOKUP: [DraftToken(8, 0.9)]}) < rate({}) < rate({LOOKUP: [DraftToken(7, 0.9)]})


@pytest.mark.parametrize("true_rates", [{0.3: 0.05, 0.9: 0.5}, {0.3: 0.7, 0.9: 0.98}, {0.3: 0.4, 0.9: 0.6}])
def test_the_true_rates_are_learned(true_rates):
    calibration, draws = Calibration(MODEL), random.Random(0)
    for _ in range(3000):
        for claimed, true_rate in true_rates.items():
            calibration.learn({MODEL: [DraftToken(7, claimed)]}, 7 if draws.random() < true_rate else 8)
    learned = {claimed: calibration.acceptance_rates({MODEL: [DraftToken(7, claimed)]})[7] for claimed in true_rates}
    assert learned == pytest.approx(true_rates, abs=0.08)

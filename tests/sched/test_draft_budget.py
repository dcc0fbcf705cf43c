"""The draft budget, on made-up costs."""

import numpy as np
import pytest

from outrider.pass_costs import PassCosts
from outrider.sched.draft_budget import DraftBudget

# Bound by memory up to 8 tokens, and by arithmetic from there on.
CURVE = {1: 0.040, 8: 0.042, 16: 0.080, 32: 0.160}


def new_budget():
    return DraftBudget(PassCosts(CURVE, max_num_tokens=256), adaptive=True)


def num_draft_tokens(budget, num_requests, probability):
    prices = budget.prices(num_requests, 200)
    return sum(price < probability for price in prices.per_token) if prices else 0


def test_drafts_shrink_to_none_as_the_load_rises_and_come_back():
    budget = new_budget()
    counts = [num_draft_tokens(budget, num_requests, probability=0.1) for num_requests in (1, 2, 4, 7, 8, 32, 1)]
    assert counts == [7, 6, 4, 1, 0, 0, 7]


def test_a_faster_engine_asks_more_of_a_draft_token():
    slow, fast = new_budget(), new_budget()
    for _ in range(20):
        fast.observe_drafting(num_base_tokens=1, num_tokens=8, num_accepted=6, draft_seconds=0.005)
    assert num_draft_tokens(fast, 1, probability=0.3) == 7 < num_draft_tokens(slow, 1, probability=0.3)


def test_fruitless_drafting_is_paused_until_it_costs_little_and_resumes_when_it_pays():
    budget = new_budget()

    def share_of_steps_that_draft(num_accepted):
        drafted = []
        for _ in range(2000):
            drafted.append(budget.prices(1, 31) is not None)
            if drafted[-1]:
                budget.observe_drafting(1, 2, num_accepted, draft_seconds=0.010)
        return np.mean(drafted[1000:])

    assert 0 < share_of_steps_that_draft(num_accepted=0) * 0.010 / 0.040 < 0.015
    assert share_of_steps_that_draft(num_accepted=1) == 1


def test_token_prices_never_fall_even_past_a_step_in_the_curve():
    added = PassCosts({1: 0.04, 6: 0.04, 7: 0.07, 12: 0.07}, max_num_tokens=64).token_seconds(1, 30)
    assert (np.diff(added) >= -1e-12).all()
    assert added[:11] == pytest.approx([0] * 5 + [0.005] * 6)


def test_costs_learn_a_new_level_and_shape_but_not_one_hiccup():
    costs = PassCosts(CURVE, max_num_tokens=64)
    costs.observe(8, 5.0)
    assert costs.seconds(8) < 0.05
    for _ in range(200):
        costs.observe(1, 0.1)
        costs.observe(8, 0.15)
    assert (costs.seconds(1), costs.seconds(8)) == pytest.approx((0.1, 0.15), rel=0.02)

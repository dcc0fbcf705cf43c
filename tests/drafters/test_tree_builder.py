"""Which draft tokens are chosen and when the model runs, with made-up drafters and a made-up clock."""

import itertools
from unittest import mock

import pytest

from outrider.drafters.base import Drafter, DraftRequestState, DraftToken
from outrider.drafters.tree.builder import TreeBuilder
from outrider.pass_costs import PassCosts
from outrider.protocol.messages import DraftBatch, NewRequestData, Prices, RequestUpdate, SamplingSpec

RIGHT, WRONG = 1, 2


class Fake(Drafter):
    def __init__(self, proposal, is_model=False):
        self.proposal, self.num_passes = proposal, 0
        if is_model:
            self.costs = PassCosts({1: 0.002, 16: 0.004}, max_num_tokens=64)
            self.costs.observe = lambda *_: None

    def propose(self, nodes):
        self.num_passes += 1
        return [self.proposal(request) for request, _ in nodes]


@pytest.fixture(autouse=True)
def _clock():
    with mock.patch("outrider.drafters.tree.expansion.time") as clock:
        clock.monotonic.side_effect = (0.02 * tick for tick in itertools.count())
        yield


def request(key=0):
    request = DraftRequestState(key, NewRequestData(SamplingSpec(), num_prompt_tokens=1))
    request.apply(RequestUpdate(key, [0, 0]))
    return request


def build(builder, requests, num_tokens=6, trees=True):
    batch = DraftBatch(1, [], max_size=31, trees=trees, prices=Prices([0.05] * num_tokens, per_second=40.0))
    return builder.build(batch, dict.fromkeys(requests, 100))


def decode(builder, one, num_steps):
    """The target always says RIGHT. Returns the last draft's tokens."""
    for _ in range(num_steps):
        draft = build(builder, [one]).get(one.key)
        num_accepted = max(len(path) for path in draft.paths() if WRONG not in path) if draft else 0
        one.apply(RequestUpdate(one.key, [RIGHT] * (num_accepted + 1)))
    return draft.tokens if draft else []


def test_a_second_choice_is_verified_in_place_of_a_longer_chain():
    builder = TreeBuilder([Fake(lambda _: [DraftToken(7, 0.6), DraftToken(8, 0.3)], is_model=True)])
    assert set(build(builder, [request()], num_tokens=4)[0].paths()[1:]) == {(7,), (7, 7), (8,), (7, 7, 7)}
    chain = build(builder, [request(1)], num_tokens=4, trees=False)[1]
    assert (set(chain.tokens), chain.parents[:3]) == ({7}, [-1, 0, 1])


def test_the_budget_goes_to_the_request_whose_draft_tokens_are_most_probable():
    builder = TreeBuilder([Fake(lambda request: [DraftToken(7, (0.9, 0.65)[request.key])])])
    drafts = build(builder, [request(0), request(1)], num_tokens=6)
    assert (len(drafts[0]), len(drafts[1])) == (5, 1)


def test_sources_are_weighed_by_what_is_accepted_and_not_by_what_they_claim():
    boastful, modest = (
        Fake(lambda _: [DraftToken(WRONG, 0.95)]),
        Fake(lambda _: [DraftToken(RIGHT, 0.3)], is_model=True),
    )
    builder, one = TreeBuilder([boastful, modest]), request()
    assert decode(builder, one, 1)[0] == WRONG
    assert decode(builder, one, 30) == [RIGHT] * 6


def test_a_useless_model_is_dropped_and_taken_up_again_when_it_improves():
    model = Fake(lambda _: [DraftToken(WRONG, 0.9)], is_model=True)
    builder, one = TreeBuilder([model]), request()
    decode(builder, one, 100)
    model.num_passes = 0
    assert decode(builder, one, 200) == [] and 0 < model.num_passes < 20
    model.proposal = lambda _: [DraftToken(RIGHT, 0.9)]
    assert len(decode(builder, one, 600)) >= 4


def test_a_large_batch_that_misses_at_once_does_not_drop_a_good_model():
    builder = TreeBuilder([Fake(lambda _: [DraftToken(RIGHT, 0.95)], is_model=True)])
    requests = [request(key) for key in range(300)]
    for step in range(4):
        assert len(build(builder, requests, num_tokens=300)) > 250
        for one in requests:
            one.apply(RequestUpdate(one.key, [WRONG if (one.key + step) % 3 == 0 else RIGHT]))


def test_the_model_rests_while_lookup_is_right():
    model, lookup = (Fake(lambda _: [DraftToken(RIGHT, 0.9)], is_model) for is_model in (True, False))
    builder, one = TreeBuilder([model, lookup]), request()
    decode(builder, one, 20)
    model.num_passes = 0
    assert decode(builder, one, 40) == [RIGHT] * 6 and model.num_passes < 5

"""The lookup drafters against brute force."""

from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.drafters.base import DraftRequestState
from outrider.drafters.ngram import NgramDrafter
from outrider.drafters.suffix import SuffixDrafter
from outrider.protocol.messages import NewRequestData, RequestUpdate, SamplingSpec


def request_of(tokens, salt=None, key=0):
    request = DraftRequestState(key, NewRequestData(SamplingSpec(), num_prompt_tokens=1, cache_salt=salt))
    request.apply(RequestUpdate(key, list(tokens)))
    return request


def proposed(drafter, request, path=()):
    return [draft_token.token for draft_token in drafter.propose([(request, path)])[0]]


TOKENS = st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), max_size=25)


@settings(max_examples=500)
@given(TOKENS.filter(bool), TOKENS, st.integers(1, 3), st.integers(3, 6))
def test_ngram_follows_the_latest_of_the_longest_matches(tokens, path, shortest, longest):
    text = tokens + path
    matches = [
        (length, end)
        for length in range(shortest, longest + 1)
        for end in range(length, len(text))
        if text[end - length : end] == text[-length:]
    ]
    expected = [text[end] for _, end in sorted(matches)[-1:]]
    proposal = NgramDrafter(shortest, longest).propose([(request_of(tokens), tuple(path))])[0]
    assert [draft_token.token for draft_token in proposal] == expected


def test_ngram_is_surer_of_a_longer_match_and_less_sure_where_earlier_ones_went_on_differently():
    def confidence(tokens):
        (draft_token,) = NgramDrafter(1, 8).propose([(request_of(tokens), ())])[0]
        assert draft_token.token == 3
        return draft_token.confidence

    disputed, alone, longer = [2, 4, 9, 2, 3, 8, 2], [9, 2, 3, 8, 2], [1, 2, 3, 1, 2]
    assert 0 < confidence(disputed) < confidence(alone) < confidence(longer) < 1


def test_suffix_follows_the_earlier_reply_that_matches_best():
    drafter = SuffixDrafter(1, 16)
    drafter.forget(request_of([1, 2, 3, 4, 50]))
    drafter.forget(request_of([9, 9, 3, 4, 60]))
    assert proposed(drafter, request_of([7, 2, 3]), path=(4,)) == [50]
    assert proposed(drafter, request_of([7, 7, 3, 4])) == [60]
    assert proposed(drafter, request_of([4, 60])) == []


def test_suffix_keeps_tenants_apart():
    drafter = SuffixDrafter(1, 16)
    drafter.forget(request_of([1, 2, 3, 4], salt="a"))
    assert [proposed(drafter, request_of([1, 2, 3], salt)) for salt in ("a", "b", None)] == [[4], [], []]


def test_suffix_forgets_the_oldest_replies():
    drafter = SuffixDrafter(1, 16, archive_tokens=100)
    for first in range(0, 1000, 10):
        drafter.forget(request_of(range(first, first + 10)))
    kept = [first for first in range(0, 1000, 10) if proposed(drafter, request_of([first, first + 1]))]
    assert 9 <= len(kept) <= 20 and kept == list(range(kept[0], 1000, 10))

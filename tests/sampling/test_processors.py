"""Logit processing against transformers' own processors, and the noise against its definition."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from outrider.errors import ServiceError
from outrider.protocol.messages import NewRequestData, RequestUpdate, SamplingSpec
from outrider.sampling.noise import gumbel_top_k, random_words
from outrider.sampling.processors import SamplingContext
from outrider.sampling.request_state import CachedRequestState

PROMPT, OUTPUT, PATH = [1, 2, 2], [3, 2, 4], (4, 5, 4)


def context_of(mask=None, **sampling):
    request = CachedRequestState(0, NewRequestData(SamplingSpec(**sampling), len(PROMPT)))
    request.apply(RequestUpdate(0, PROMPT + OUTPUT))
    return SamplingContext(request, PATH, mask)


@pytest.mark.parametrize("seed", range(30))
def test_scores_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    logits = (3 * random.standard_normal(500)).astype(np.float32)
    top_k, top_p, min_p = int(random.choice([0, 1, 20, 9999])), random.choice([1, 0.9, 0.3]), random.choice([0, 0.02])
    context = context_of(
        temperature=0.8,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=1.3,
        frequency_penalty=0.4,
        presence_penalty=-0.7,
        logit_bias={4: 9.0, 1: 7.0},
    )
    expected, token_ids = torch.tensor(logits)[None], torch.tensor([PROMPT + OUTPUT + list(PATH)])
    expected[0, [4, 1]] += torch.tensor([9.0, 7.0])
    expected = RepetitionPenaltyLogitsProcessor(1.3)(token_ids, expected)
    counts = torch.bincount(token_ids[0, len(PROMPT) :], minlength=500)
    expected -= 0.4 * counts - 0.7 * (counts > 0)
    for warper in (
        TemperatureLogitsWarper(0.8),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or 500),
        TopPLogitsWarper(top_p),
    ):
        expected = warper(token_ids, expected)
    torch.testing.assert_close(torch.tensor(context.scores(logits)).log_softmax(0), expected[0].log_softmax(0))


def test_min_tokens_counts_draft_tokens_and_yields_to_a_grammar():
    logits, ends = np.zeros(32, np.float32), frozenset({9})
    assert context_of(min_tokens=7, stop_token_ids=ends).scores(logits)[9] == -np.inf
    assert context_of(min_tokens=6, stop_token_ids=ends).scores(logits)[9] == 0
    assert context_of(np.array([1 << 9], np.int32), min_tokens=7, stop_token_ids=ends).scores(logits).argmax() == 9


def test_logits_that_are_not_finite_are_an_error():
    with pytest.raises(ServiceError, match="not finite"):
        context_of().scores(np.array([0, np.nan], np.float32))


def words_of(key, position, count, first=0):
    words = np.zeros(count, np.uint32)
    random_words(key % 2**32, key >> 32, first, position, words)
    return words


def test_the_generator_gives_the_published_threefry_answers():
    assert words_of(0, 0, 1)[0] == 0x6B200159
    assert words_of(2**64 - 1, 2**32 - 1, 1, first=2**32 - 1)[0] == 0x1CB996FC
    assert words_of(0x0370734413198A2E, 0x85A308D3, 1, first=0x243F6A88)[0] == 0xC4923A9C


@pytest.mark.parametrize("spread", [0.1, 3, 30])
def test_pruning_never_changes_the_top_tokens(spread):
    scores = (spread * np.random.default_rng(0).standard_normal(5003)).astype(np.float32)
    for position in range(40):
        noisy = scores - np.log(-np.log((words_of(77, position, 5003) + 0.5) / 2**32))
        assert gumbel_top_k(scores, 5, 77, position)[0] == np.argsort(-noisy)[:5].tolist()


def test_ties_go_to_the_lowest_id_and_masked_tokens_are_never_sampled():
    scores = np.array([-np.inf, 2, 5, 5, -np.inf], np.float32)
    assert gumbel_top_k(scores, 5) == ([2, 3, 1], [5, 5, 2])


def test_the_top_token_is_a_sample_from_the_softmax():
    probs = np.array([0.5, 0.25, 0.15, 0.07, 0.03])
    draws = [gumbel_top_k(np.log(probs, dtype=np.float32), 1, 5, position)[0][0] for position in range(20000)]
    assert stats.chisquare(np.bincount(draws), probs * 20000).pvalue > 0.001

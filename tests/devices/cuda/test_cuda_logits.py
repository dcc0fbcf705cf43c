"""The card's answers against the host's."""

import numpy as np
import pytest
import torch

from outrider.devices.cuda import logits as cuda_logits
from outrider.devices.cuda.logits import CudaLogits
from outrider.errors import ServiceError
from outrider.sampling.sample import SamplingMetadata, sample
from tests.devices.cuda.support import DEVICE
from tests.sampling.test_processors import context_of

VOCAB = 700
KEY = 0xF370734493198A2E
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.7}


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(704), tokens), bitorder="little").view(np.int32)


def sampled(mask=None, **options):
    return context_of(mask, **{"temperature": 0.8, "noise_key": KEY} | options)


# Row 0 is random, row 1 is full of ties, and row 2 favours the tokens that have been said.
QUESTIONS = {
    "ties": SamplingMetadata(1, context_of(), 5, num_top_logprobs=3),
    "noise": SamplingMetadata(0, sampled(), 8, num_top_logprobs=0),
    "top_k with ties": SamplingMetadata(1, sampled(top_k=9), num_top_logprobs=0, mode="processed_logprobs"),
    "top_p": SamplingMetadata(0, sampled(top_p=0.9), num_top_logprobs=0, mode="processed_logprobs"),
    "min_p": SamplingMetadata(0, sampled(min_p=0.02, top_k=9999), num_top_logprobs=0, mode="processed_logprobs"),
    "all truncations": SamplingMetadata(
        0, sampled(min_p=1e-3, top_k=6, top_p=0.8), 8, False, (), 7, "processed_logits"
    ),
    "penalties": SamplingMetadata(2, context_of(logit_bias={4: 9.0, 1: -50.0, 650: 30.0}, **PENALTIES), 7),
    "penalties below zero": SamplingMetadata(2, context_of(mask_of([1, 2, 6]), logit_bias={1: -50.0}, **PENALTIES), 4),
    "frequency alone": SamplingMetadata(2, context_of(frequency_penalty=0.5), 6),
    "mask": SamplingMetadata(0, sampled(mask_of([31, 32, 699])), 5, num_top_logprobs=2, mode="raw_logits"),
    "held back": SamplingMetadata(2, context_of(min_tokens=7, stop_token_ids=frozenset({1, 2, 3})), 3),
    "nothing else left": SamplingMetadata(
        0, context_of(mask_of([9]), min_tokens=7, stop_token_ids=frozenset({9, 10})), 2
    ),
    "ratio": SamplingMetadata(2, sampled(top_k=5), scored_tokens=[3, 600, 1], num_top_logprobs=1),
    "nothing outside": SamplingMetadata(0, sampled(mask_of([8, 300])), scored_tokens=[300, 8], num_top_logprobs=0),
    "prompt": SamplingMetadata(1, None, 0, False, [400], 2),
}


@pytest.fixture
def logits(monkeypatch):
    monkeypatch.setattr(cuda_logits, "_MAX_BLOCK", 512)
    monkeypatch.setattr(cuda_logits, "_MAX_CHUNK", 256)
    rows = 3 * np.random.default_rng(0).standard_normal((3, VOCAB), np.float32)
    rows[1] = rows[1].round().clip(max=6)
    rows[2, 1:6] += 20
    return rows


def on_card(logits):
    return CudaLogits(torch.tensor(logits, device=DEVICE))


def numbers_in(found):
    ranked = [
        number for each in found.candidates + found.top_logprobs for number in (each.token, each.logprob, each.rank)
    ]
    return [*map(len, found), *found.top_tokens, *found.top_scores, *found.scored_probs, *ranked]


def test_answers_equal_the_hosts(logits):
    metadata = list(QUESTIONS.values())
    ours, hosts = sample(on_card(logits), metadata), sample(logits, metadata)
    for number, name in enumerate(QUESTIONS):
        assert numbers_in(ours(number)) == pytest.approx(numbers_in(hosts(number)), abs=1e-5), name


@pytest.mark.parametrize("vocab_size", [690, 704])
def test_a_drafters_rows_are_cut_or_padded(logits, vocab_size):
    metadata = [SamplingMetadata(1, context_of(mask_of([5, 689, 695, 702])), 4)]
    assert sample(on_card(logits), metadata, vocab_size)(0) == sample(logits, metadata, vocab_size)(0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail_their_own_row(logits, value):
    logits[0, 600] = value
    outputs = sample(
        on_card(logits),
        [SamplingMetadata(0, sampled(top_p=0.5), num_top_logprobs=1), SamplingMetadata(2, context_of())],
    )
    assert outputs(1).top_tokens == [logits[2].argmax()]
    with pytest.raises(ServiceError, match="not finite"):
        outputs(0)

"""Sampled replies fit the target's exact distribution, whatever the drafter and the acceptance rule."""

import collections
import functools
import itertools
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

from outrider import SamplingParams, StructuredOutputsParams
from outrider.drafters.base import DraftRequestState
from outrider.grammar.spec import make_spec
from outrider.pass_costs import PassCosts
from outrider.sched import grammar_jobs
from outrider.sched.scheduler import Scheduler
from tests.support.engine import cheap_drafts, ids, local
from tests.support.tiny import EOS, hf_logits, load_hf_model, make_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_compiler")]

LETTERS = make_tokenizer().convert_tokens_to_ids(list("ABCDE"))
PROMPT = [*LETTERS, *LETTERS[::-1]]
BIAS = dict.fromkeys(LETTERS, 50.0)  # leaves a vocabulary of five
NUM_SAMPLES = 3072
THRESHOLD = 1e-4


@pytest.fixture(autouse=True)
def _seeded():
    """The ratio rule serves only unseeded requests, so seed its sources instead.

    Its samples also follow the drafts, so stop the clocks by which those are chosen.
    """
    generator = random.Random(0)
    stopped = types.SimpleNamespace(monotonic=lambda: 0.0, thread_time=lambda: 0.0)
    with (
        mock.patch("outrider.drafters.tree.expansion.time", stopped),
        mock.patch("outrider.grammar.state.time", stopped),
        mock.patch.object(Scheduler, "__init__", functools.partialmethod(Scheduler.__init__, clock=stopped.monotonic)),
        mock.patch.object(PassCosts, "seconds", lambda _, num_tokens: 0.001 * num_tokens),
        mock.patch("secrets.randbits", generator.getrandbits),
        mock.patch("outrider.drafters.from_logits._random", random.Random(1)),
        mock.patch("outrider.actors.sampler.random", mock.Mock(Random=lambda: random.Random(2))),
    ):
        yield


def exact_probs(model, legal):
    """Of the second and third tokens. The first is never drafted."""

    def next_probs(reply):
        scores = torch.full((1, 300), -torch.inf)
        scores[0, legal] = hf_logits(model, [*PROMPT, *reply])[-1, legal]
        scores[0, list(set(reply))] -= 0.5
        return TopPLogitsWarper(0.95)(None, TopKLogitsWarper(4)(None, scores / 1.2))[0].double().softmax(0)

    after = {reply: next_probs(reply) for size in range(3) for reply in itertools.product(legal, repeat=size)}
    probs = collections.Counter()
    for a, b, c in itertools.product(legal, repeat=3):
        probs[b, c] += float(after[()][a] * after[a,][b] * after[a, b][c])
    return +probs


def p_value(folder, speculation, regex=None):
    params = SamplingParams(
        n=128, max_tokens=4, temperature=1.2, top_k=4, top_p=0.95, presence_penalty=0.5, logit_bias=BIAS
    )
    params.structured_outputs = StructuredOutputsParams(regex=regex) if regex else None
    with cheap_drafts(), local(folder, speculative_config=speculation, max_num_seqs=32) as llm:
        if regex:  # compiled beforehand, so that no thread decides the order of admission
            spec = make_spec(params.structured_outputs, "none")
            grammar_jobs.GrammarCompiler(llm.input_processor.vocabulary, (EOS,)).compile(spec).result()
        # One request at a time, since a later one would join at whichever step it happened to meet.
        outputs = [llm.generate(ids(PROMPT), params, use_tqdm=False)[0] for _ in range(NUM_SAMPLES // params.n)]
        counts = llm.status()["speculation"]
    assert NUM_SAMPLES / 8 < counts["accepted_tokens"] < counts["draft_tokens"]
    seen = collections.Counter(tuple(sample.token_ids[1:3]) for output in outputs for sample in output.outputs)
    probs = exact_probs(load_hf_model(folder), LETTERS[:3] if regex else LETTERS)
    if not seen.keys() <= probs.keys():
        return 0.0
    return stats.chisquare([seen[pair] for pair in probs], NUM_SAMPLES * np.array(list(probs.values()))).pvalue


@pytest.fixture
def poor(tiny_model):
    return {"model": tiny_model(seed=5), "num_speculative_tokens": 4}


@pytest.mark.parametrize("acceptance", ["match", "ratio"])
@pytest.mark.parametrize("drafting", ["chains", "mixed trees", "lookup"])
def test_the_samples_fit(tiny_model, poor, acceptance, drafting):
    speculation = {
        "chains": poor | {"method": "draft_model", "adaptive": False},
        "mixed trees": poor,
        "lookup": {"method": "ngram", "adaptive": False},
    }[drafting]
    assert p_value(tiny_model(), speculation | {"acceptance": acceptance}) > THRESHOLD


def test_the_ratio_rule_fits_with_mass_outside_the_drafters_support(tiny_model, poor):
    with mock.patch("outrider.drafters.from_logits._SUPPORT_SIZE", 2):
        assert p_value(tiny_model(), poor | {"acceptance": "ratio"}) > THRESHOLD


@pytest.mark.parametrize("acceptance", ["match", "ratio"])
def test_the_samples_fit_a_grammar_that_the_drafter_ignores(tiny_model, poor, acceptance):
    with mock.patch.object(DraftRequestState, "catch_up", return_value=True):  # so it never gets a matcher
        assert p_value(tiny_model(), poor | {"acceptance": acceptance}, regex="[ABC]{9}") > THRESHOLD


def test_a_biased_ratio_sampler_is_caught(tiny_model, poor):
    from outrider.actors.sampler import choose_by_ratio

    def lenient(token, q, scored, generator):
        is_possible = scored.support_probs[q.tokens.index(token)] > 0
        return token if is_possible and generator.random() < 0.3 else choose_by_ratio(token, q, scored, generator)

    with mock.patch("outrider.actors.sampler.choose_by_ratio", lenient):
        assert p_value(tiny_model(), poor | {"acceptance": "ratio"}) < THRESHOLD


def test_noise_that_repeats_along_a_reply_is_caught(tiny_model, poor):
    with mock.patch("outrider.sampling.processors.SamplingContext.output_position", 0):
        assert p_value(tiny_model(), poor) < THRESHOLD


def test_the_samples_of_one_request_are_independent(tiny_model):
    params = [SamplingParams(n=2, max_tokens=1, temperature=2, logit_bias=BIAS, seed=seed) for seed in range(1500)]
    with local(tiny_model()) as llm:
        outputs = llm.generate([ids(PROMPT)] * len(params), params, use_tqdm=False)
    first, second = ([output.outputs[index].token_ids[0] for output in outputs] for index in range(2))
    assert stats.chi2_contingency(stats.contingency.crosstab(first, second).count).pvalue > THRESHOLD

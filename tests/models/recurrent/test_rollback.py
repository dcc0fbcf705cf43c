"""States and logits after a rejected draft have the bits of plain decoding."""

import functools
import itertools

import numpy as np
import pytest

from outrider.drafters.base import Drafter, DraftRequestState, DraftToken
from outrider.drafters.draft_model import DraftModel
from outrider.executor.loader import load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.protocol.messages import NewRequestData, RequestUpdate, SamplingSpec, StateUpdate
from outrider.sched.context import SchedulerSpec
from tests.support.engine import local, random_tokens
from tests.support.replies import ask, bits
from tests.support.tiny import RECURRENT_FAMILIES, VOCAB_SIZE, hf_logits, load_hf_model

TEXT = random_tokens(30)
NUM_DRAFT_TOKENS = 4


@pytest.fixture(scope="module", params=RECURRENT_FAMILIES)
def runner(request, tiny_model):
    return load_runner(ModelSpec(Checkpoint(tiny_model(request.param)), max_model_len=64, num_threads=3))


def seq(slot, tokens, first, position=None, verified=None):
    position = first if position is None else position
    state = StateUpdate(slot if position else None, position, slot, verified or first + len(tokens))
    return SequenceInput(tokens, first, [slot], range(len(tokens)), state=state)


def test_each_request_of_a_batch_keeps_its_own_number_of_draft_tokens(runner):
    counts, plain = range(NUM_DRAFT_TOKENS + 1), NUM_DRAFT_TOKENS + 1
    runner.forward([seq(kept, TEXT[: 10 + kept] + [9] * (NUM_DRAFT_TOKENS - kept), 0, verified=10) for kept in counts])
    logits = runner.forward([seq(kept, [TEXT[10 + kept]], 10 + kept, position=10) for kept in counts]).copy()
    for kept in counts:
        assert np.array_equal(logits[kept], runner.forward([seq(plain, TEXT[: 11 + kept], 0)])[-1])
        assert np.array_equal(runner.states.slots[kept], runner.states.slots[plain])
    assert not np.array_equal(runner.states.slots[0], runner.states.slots[1])


@pytest.mark.parametrize("cuts", [range(31), (0, 1, 3, 11, 12, 30)])
def test_chunks_change_no_bit(runner, cuts):
    whole = runner.forward([seq(0, TEXT, 0)]).copy()
    chunks = [runner.forward([seq(1, TEXT[a:b], a)]).copy() for a, b in itertools.pairwise(cuts)]
    assert np.array_equal(np.concatenate(chunks), whole)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoehybrid", {"num_local_experts": 3}),
        ("granitemoehybrid", {"position_embedding_type": "rope"}),
        ("falcon_h1", {"mamba_rms_norm": False}),
        ("falcon_h1", {"mamba_norm_before_gate": False, "time_step_limit": [0.5, 1.5]}),
        ("mamba2", {"dtype": "bfloat16"}),
        ("jamba", {"dtype": "bfloat16"}),
    ],
)
def test_variants_equal_hf(tiny_model, family, options):
    folder = tiny_model(family, **options)
    runner = load_runner(ModelSpec(Checkpoint(folder), dtype="float32", max_model_len=64, num_threads=1))
    np.testing.assert_allclose(runner.forward([seq(0, TEXT, 0)]), hf_logits(load_hf_model(folder), TEXT), atol=5e-4)


class Scripted(Drafter):
    """Knows the reply. In turn it proposes it all, nothing, and each shorter part of it followed by mistakes."""

    name = "scripted"

    def __init__(self, text):
        self._text = text
        self._script = itertools.cycle([NUM_DRAFT_TOKENS, None, *range(NUM_DRAFT_TOKENS)])

    def propose(self, nodes):
        [(request, path)] = nodes
        if not path:
            self._num_right = next(self._script)
        if self._num_right is None:
            return [[]]
        token = self._text[len(request.tokens) + len(path)]
        return [[DraftToken((token + (len(path) >= self._num_right)) % VOCAB_SIZE, 0.9)]]


@pytest.mark.parametrize("family", ["mamba", "granitemoehybrid", "lfm2", "qwen3_next"])
def test_full_empty_and_partly_wrong_drafts_in_turn(tiny_model, monkeypatch, family):
    with local(tiny_model(family)) as llm:
        expected = bits(ask(llm, [TEXT], max_tokens=100))
    monkeypatch.setattr("outrider.actors.proposer.create_drafters", lambda *_: [Scripted(TEXT + expected[0][0])])
    with local(
        tiny_model(family), speculative_config={"adaptive": False, "num_speculative_tokens": NUM_DRAFT_TOKENS}
    ) as llm:
        assert bits(ask(llm, [TEXT], max_tokens=100)) == expected
        accepted = llm.status()["speculation"]["accepted_by_position"]
    assert len(set(accepted)) == NUM_DRAFT_TOKENS


@pytest.mark.parametrize(("target", "drafter"), [("llama", "mamba2"), ("mamba2", "llama")])
def test_adaptive_drafting_across_kinds_of_model(tiny_model, target, drafter):
    prompts = [TEXT * 2, TEXT[:7] * 5]
    with (
        local(tiny_model(target)) as plain,
        local(tiny_model(target), speculative_config={"model": tiny_model(drafter)}) as drafting,
    ):
        assert bits(ask(drafting, prompts, max_tokens=50)) == bits(ask(plain, prompts, max_tokens=50))


def test_a_recurrent_drafter_rolls_back_exactly_and_answers_one_branch(runner):
    drafter = DraftModel(runner)
    drafter._target_vocab_size = VOCAB_SIZE

    def request(key, tokens):
        made = DraftRequestState(key, NewRequestData(SamplingSpec(), 10))
        made.apply(RequestUpdate(key, tokens))
        return made

    for kept in range(4):
        rolled, fresh = request(1, TEXT[:10]), request(2, TEXT[: 10 + kept] + [8] * bool(kept))
        for depth in range(4):
            path = tuple(TEXT[10 : 10 + depth])
            siblings = [(rolled, (*path[:-1], 7))] if path else []
            answer, *unanswered = drafter.propose([(rolled, path), *siblings])
            assert answer and not any(unanswered)
        rolled.apply(RequestUpdate(1, fresh.tokens[10:]))
        assert drafter.propose([(rolled, ())]) == drafter.propose([(fresh, ())])
        drafter.forget(rolled)
        drafter.forget(fresh)


@pytest.mark.parametrize("num_states", [2, 5])
def test_two_steps_in_flight_with_few_state_slots(tiny_model, monkeypatch, num_states):
    folder = tiny_model("bamba")
    prompts = [random_tokens(40 + 9 * seed) + random_tokens(20, seed) for seed in range(6)]
    with local(folder, enable_prefix_caching=False) as llm:
        expected = bits(ask(llm, prompts, max_tokens=40))
    monkeypatch.setattr("outrider.models.runner.ModelRunner._size_states", lambda *_: num_states)
    monkeypatch.setattr("outrider.cluster.plan.SchedulerSpec", functools.partial(SchedulerSpec, steps_in_flight=2))
    draft = {"model": tiny_model("bamba", noise=0.03), "adaptive": False}
    with local(folder, speculative_config=draft, max_num_batched_tokens=50) as llm:
        outputs = ask(llm, prompts, max_tokens=40)
    assert bits(outputs) == expected
    # With two slots, each saved state evicts the one before.
    assert num_states == 2 or any(output.num_cached_tokens for output in outputs)

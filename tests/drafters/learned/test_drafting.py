import threading
import time
from unittest import mock

import pytest

from outrider import SamplingParams, StructuredOutputsParams
from outrider.actors.host import Host
from outrider.drafters.hidden_states import ReceivedHiddenStates
from outrider.models.hidden_states import HiddenStateCache
from outrider.protocol import messages as m
from tests.support.engine import greedy, ids, is_idle, local, random_prompt, replies
from tests.support.head_layouts import LAYOUTS, publish
from tests.support.heads import assert_follows_equations, draft_and_check, favouring, observed

PROMPTS = [random_prompt(37), random_prompt(2, seed=1)]
CHAINS = {"adaptive": False, "num_speculative_tokens": 2}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(num_hidden_layers=8)


@pytest.mark.parametrize(("method", "layout"), [(method, each) for method in LAYOUTS for each in LAYOUTS[method][1]])
def test_each_layout_is_found_and_follows_its_equations_in_trees_across_rejections(model, tmp_path, method, layout):
    head = publish(tmp_path, model, method, layout)
    seen, status = draft_and_check(model, head, None, PROMPTS, favouring(max_tokens=10), max_num_batched_tokens=16)
    drafted = status["speculation"]["by_source"][method]
    assert 0 < drafted["accepted"] < drafted["drafted"]
    assert max(len(path) for _, path, _ in seen) >= 2
    siblings = [(*tokens, None, *path[:-1]) for tokens, path, _ in seen if path]
    assert len(set(siblings)) < len(siblings)


@pytest.mark.parametrize("method", ["medusa", "eagle3"])
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "jamba", "granitemoehybrid"])
def test_fused_and_hf_passes_of_any_kind_of_model_give_its_hidden_states(tiny_model, tmp_path, family, method):
    target = tiny_model(family)
    head = publish(tmp_path, target, method)
    _, status = draft_and_check(target, head, method, PROMPTS, favouring(max_tokens=8), max_num_batched_tokens=16)
    assert status["speculation"]["accepted_tokens"]


@pytest.mark.parametrize("method", LAYOUTS)
def test_preemption_penalties_and_grammars(tiny_model, tmp_path, method, shared_compiler):
    target, pattern = tiny_model(), StructuredOutputsParams(regex="[a-c]{60}")
    params = [favouring(max_tokens=48, frequency_penalty=0.1), favouring(max_tokens=48, repetition_penalty=1.1)]
    params.append(greedy(structured_outputs=pattern, max_tokens=48, temperature=2, seed=1))
    prompts = [random_prompt(26, seed) for seed in range(3)]
    small = {"max_model_len": 96, "kv_cache_memory_bytes": 190_000}
    _, status = draft_and_check(target, publish(tmp_path, target, method), method, prompts, params, CHAINS, **small)
    assert status["totals"]["preemptions"] and status["speculation"]["accepted_tokens"]


@pytest.mark.parametrize("head_has_prefix", [True, False])
def test_a_prefix_hit_recomputes_nothing_and_drafts_as_well(model, tmp_path, head_has_prefix):
    head, prompt = publish(tmp_path, model, "eagle3"), random_prompt(70)
    drafting = CHAINS | {"model": head.folder, "method": "eagle3"}
    with (
        observed(**{} if head_has_prefix else {"prefix_cache_bytes": 0}) as seen,
        local(model, speculative_config=drafting) as llm,
    ):
        llm.generate(prompt, favouring(max_tokens=6), use_tqdm=False)
        seen.clear()
        [output] = llm.generate(prompt, favouring(max_tokens=6), use_tqdm=False)
    assert output.num_cached_tokens == 64
    assert len(seen[0][0]) == (71 if head_has_prefix else 72)  # asking for what it lacks takes it a step
    assert_follows_equations(seen, head)


def test_prompts_that_differ_only_in_their_first_token_share_nothing(model, tmp_path):
    head, rest = publish(tmp_path, model, "eagle"), random_prompt(40)["prompt_token_ids"]
    draft_and_check(model, head, "eagle", [ids([2, *rest]), ids([3, *rest])], favouring(max_tokens=4), max_num_seqs=1)


def test_long_prompts_come_in_parts_and_little_is_held_uncomputed(model, tmp_path):
    add, held = ReceivedHiddenStates.add, {}

    def measuring(received, *arguments):
        add(received, *arguments)
        held[received] = received.end - received.start
        assert sum(each.end - each.start for each in held) <= 40 + 3 * 4

    with (
        mock.patch.multiple("outrider.sched.hidden_states", _MAX_BACKLOG=40, MAX_UNVERIFIED=2),
        mock.patch("outrider.drafters.learned.drafter.MAX_PREFILL_PER_STEP", 20),
        mock.patch.object(ReceivedHiddenStates, "add", measuring),
    ):
        prompts = [random_prompt(60, seed) for seed in range(3)]
        seen, _ = draft_and_check(model, publish(tmp_path, model, "eagle"), "eagle", prompts, favouring(), CHAINS)
    assert len(seen[0][0]) > 61 and len({tokens[0] for tokens, _, _ in seen}) == 3


def test_hidden_states_that_cannot_be_read_cost_only_speed(model, tmp_path):
    read, faults = HiddenStateCache.read, [RuntimeError("out of memory")] * 2

    def failing_twice(store, addresses):
        if faults:
            raise faults.pop()
        return read(store, addresses)

    with mock.patch.object(HiddenStateCache, "read", failing_twice):
        draft_and_check(model, publish(tmp_path, model, "eagle"), "eagle", PROMPTS[:1], favouring(max_tokens=8), CHAINS)
    assert not faults


def test_the_ratio_rule_never_reads_the_hidden_states_of_a_rejected_draft_token(model, tmp_path):
    head, params = publish(tmp_path, model, "eagle3"), favouring(seed=None, max_tokens=20)
    drafting = CHAINS | {"model": head.folder, "method": "eagle3", "acceptance": "ratio"}
    with observed() as seen, local(model, speculative_config=drafting) as llm:
        llm.generate(PROMPTS, params, use_tqdm=False)
    assert_follows_equations(seen, head)


@pytest.mark.parametrize("fault", ["late", "lost"])
def test_hidden_states_may_come_after_the_call_or_never(model, tmp_path, fault):
    send, timers = Host._send, []

    def unreliably(host, sender, to, message):
        if not isinstance(message, m.HiddenStates):
            send(host, sender, to, message)
        elif fault == "late" or message.step > 2:
            timers.append(threading.Timer(0.02, send, (host, sender, to, message)))
            timers[-1].start()

    head = publish(tmp_path, model, "eagle3")
    with (
        mock.patch.object(Host, "_send", unreliably),
        mock.patch("outrider.actors.proposer._HIDDEN_STATES_TIMEOUT", {"late": 60, "lost": 0.3}[fault]),
    ):
        seen, _ = draft_and_check(model, head, "eagle3", PROMPTS[:1], favouring(max_tokens=8), CHAINS)
    assert (len(seen[0][0]) == 38) == (fault == "late")


def test_no_hidden_states_outlive_their_request(model, tmp_path):
    drafting = CHAINS | {"model": publish(tmp_path, model, "eagle3").folder}
    with local(model, speculative_config=drafting) as llm:
        replies(llm, PROMPTS, [SamplingParams(max_tokens=1), favouring()])
        next(llm.stream(PROMPTS[0], favouring(max_tokens=400)))
        proposer = llm._connection._host._roles["proposer/0"]
        for _ in range(200):
            if is_idle(llm) and not proposer._hidden_states._received and not proposer._drafters[0]._cache.sequences:
                break
            time.sleep(0.01)
        assert not proposer._hidden_states._received and not proposer._drafters[0]._cache.sequences


def test_a_sharded_target_gives_its_hidden_states(tiny_model, tmp_path):
    head = publish(tmp_path, tiny_model(), "eagle3")
    drafting = CHAINS | {"model": head.folder}
    with observed() as seen, local(tiny_model(), speculative_config=drafting, tensor_parallel_size=2) as llm:
        replies(llm, PROMPTS, favouring(max_tokens=6))
    assert_follows_equations(seen, head)

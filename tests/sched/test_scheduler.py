"""The scheduler on made-up tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.kv_cache.block_pool import BlockPool
from outrider.protocol import messages as m
from outrider.sched.planning import Planner
from outrider.sched.request import Request
from outrider.sched.waiting import WaitingQueue
from tests.support.simulation import EOS, MAX_MODEL_LEN, Simulation, plain_reply

ENDS = m.SamplingSpec(stop_token_ids=frozenset({EOS}))


def request(id_, length, max_tokens=20, sampling=m.SamplingSpec(), **fields):  # noqa: B008
    prompt = [(id_ % 3 + position) % 23 for position in range(length)]
    return m.RequestSpec(id_, prompt, min(max_tokens, MAX_MODEL_LEN - length), sampling, **fields)


def assert_nothing_is_held(simulation):
    status = simulation.status()
    assert status["cache"]["used_blocks"] == 0
    assert not any(status["requests"].values())
    assert not any(worker.tokens for worker in simulation.workers.values())


ACTIONS = st.one_of(
    st.tuples(st.just("submit"), st.integers(1, 40), st.integers(1, 40), st.booleans(), st.integers(-1, 1)),
    st.tuples(st.just("deliver"), st.integers(1, 40), st.booleans()),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("replace"), st.integers(0, 99)),
    st.tuples(st.just("replace sampler"), st.integers(0, 5)),
    st.tuples(st.just("wait")),
)


@settings(max_examples=300)
@given(
    actions=st.lists(ACTIONS, min_size=10, max_size=60),
    seed=st.integers(0, 999),
    num_scorers=st.integers(1, 2),
    num_blocks=st.integers(12, 30),
    max_idle_blocks=st.sampled_from([0, 3, 30]),
    max_num_batched_tokens=st.integers(2, 40),
    max_num_seqs=st.integers(1, 8),
    steps_in_flight=st.integers(1, 3),
    adaptive=st.booleans(),
)
def test_every_request_ends_once_with_its_plain_reply_and_no_block_leaks(actions, **options):
    simulation, specs, cancelled = Simulation(**options, recovery_timeout=1e9), [], set()
    for action in actions:
        match action:
            case ("submit", length, max_tokens, may_end, priority):
                specs.append(
                    request(len(specs), length, max_tokens, ENDS if may_end else m.SamplingSpec(), priority=priority)
                )
                simulation.tell(m.Submit(specs[-1:]))
            case ("deliver", count, repeat):
                for _ in range(count):
                    simulation.deliver_one(repeat)
            case ("cancel", index) if specs:
                cancelled.add(index % len(specs))
                simulation.tell(m.Cancel([index % len(specs)]))
            case ("replace", index):
                simulation.replace(sorted(simulation.workers)[index % len(simulation.workers)])
            case ("replace sampler", num_deliveries_without):
                if num_deliveries_without:
                    simulation.kill_sampler()
                for _ in range(num_deliveries_without):
                    simulation.deliver_one()
                simulation.replace_sampler()
            case ("wait",):
                simulation.wait(60)
    simulation.deliver_all()
    for spec in specs:
        tokens, expected = simulation.tokens(spec.id), plain_reply(spec)
        ends = [event.finish_reason for event in simulation.events[spec.id] if event.finish_reason]
        if spec.id in cancelled and not ends:
            assert tokens == expected[: len(tokens)]
        elif ends == ["error"]:
            assert "scorers in a row" in simulation.events[spec.id][-1].failure.message
            assert sum(action[0] == "replace" for action in actions) >= 4 and tokens == expected[: len(tokens)]
        else:
            assert tokens == expected
            assert ends == [simulation.events[spec.id][-1].finish_reason]
            assert ends == ["stop" if expected[-1] in spec.sampling.stop_token_ids else "length"]
    assert_nothing_is_held(simulation)


def test_a_small_cache_preempts_and_loses_nothing():
    simulation, specs = Simulation(num_blocks=12), [request(id_, 3, 40) for id_ in range(4)]
    simulation.tell(m.Submit(specs))
    assert simulation.status() and simulation.status()["totals"]["preemptions"] > 0
    assert [simulation.tokens(spec.id) for spec in specs] == [plain_reply(spec) for spec in specs]


def test_a_silent_proposer_costs_one_deadline_and_drafts_again_when_it_answers():
    simulation, spec = Simulation(accuracy=1.0), request(0, 4)
    simulation.tell(m.Submit([spec]))
    simulation.deliver_all(skip="proposer/0")
    assert len(simulation.tokens(0)) == 1
    simulation.now += 60
    simulation.tell(m.Tick())
    simulation.deliver_all(skip="proposer/0")
    assert simulation.tokens(0) == plain_reply(spec)
    simulation.deliver_all()
    simulation.tell(m.Submit([request(1, 4)]))
    simulation.deliver_all()
    assert len(simulation.events[1]) < 15


def test_a_long_prompt_is_prefilled_in_chunks_while_another_request_decodes():
    simulation = Simulation(num_blocks=40, max_num_batched_tokens=5, num_speculative_tokens=0)
    simulation.tell(m.Submit([request(0, 1, 40), request(1, 40)]))
    while not simulation.events[1]:
        assert simulation.deliver_one()
    assert len(simulation.tokens(0)) >= 9


def test_the_most_urgent_waiting_request_starts_first():
    simulation = Simulation(max_num_seqs=1)
    simulation.tell(m.Submit([request(id_, 3, priority=priority) for id_, priority in enumerate([0, 5, -5, 0])]))
    simulation.deliver_all()
    assert list(simulation.events) == [2, 0, 3, 1]


def test_a_full_queue_refuses_only_the_excess():
    simulation = Simulation(max_queued=3)
    simulation.tell(m.Submit([request(id_, 3) for id_ in range(4)]))
    simulation.deliver_all()
    assert [simulation.events[id_][-1].finish_reason for id_ in range(4)] == ["length"] * 3 + ["error"]
    assert simulation.events[3][0].failure.kind == "overloaded"


def test_a_client_cancels_only_its_own_requests():
    simulation = Simulation()
    simulation.tell(m.Submit([request(0, 3)]), "leaving")
    simulation.tell(m.Submit([request(1, 3)]), "staying")
    simulation.tell(m.Cancel([1]), "leaving")
    simulation.tell(m.Cancel(None), "leaving")
    simulation.deliver_all()
    assert (len(simulation.tokens(0)), len(simulation.tokens(1))) == (0, 20)
    assert_nothing_is_held(simulation)


@pytest.mark.parametrize("num_scorers", [1, 2])
def test_a_request_that_waits_for_a_prefix_holds_up_no_other(num_scorers):
    # One scorer takes the short request only if its budget has room beside the long prompt.
    budget = {"max_num_batched_tokens": 4 if num_scorers == 2 else 44}
    simulation = Simulation(num_scorers=num_scorers, num_blocks=40, max_idle_blocks=40, **budget)
    specs = [request(0, 40, 5), request(3, 40, 5), request(1, 3, 1)]
    simulation.tell(m.Submit(specs))
    simulation.tell(m.StatusQuery(-1))
    simulation.deliver_all(skip=next(iter(simulation.scheduler._replicas)))  # the one with the long prompt
    assert simulation.events[-1][0].status["requests"] == {"running": 2, "waiting": 1}
    assert num_scorers == 1 or simulation.tokens(1) == plain_reply(specs[2])
    simulation.deliver_all()
    assert [simulation.tokens(spec.id) for spec in specs] == [plain_reply(spec) for spec in specs]
    assert simulation.events[3][0].num_cached_tokens == 36


def test_a_request_that_waits_for_a_prefix_asks_for_no_scorer_and_outlives_the_one_that_it_waits_for():
    simulation = Simulation(num_blocks=40, max_idle_blocks=40, max_num_batched_tokens=4, scale_up_delay=1)
    simulation.tell(m.Submit([request(0, 40, 5), request(3, 40, 5)]))
    simulation.wait(5)
    simulation.tell(m.Cancel([0]))
    simulation.deliver_all()
    assert m.ScaleUpRequest() not in simulation.to_front
    assert simulation.tokens(3) == plain_reply(request(3, 40, 5))


def test_the_draft_of_another_step_preempts_nothing():
    waiting = WaitingQueue()
    planner = Planner(BlockPool(4, block_size=4), waiting, max_num_tokens=99, max_running=9, paged=False)
    drafted, growing, least_urgent = (Request(key, "client", request(key, 4), None, ()) for key in range(3))
    for each in (drafted, growing, least_urgent):
        waiting.push(each)
        assert planner.admit()
    drafted.in_flight = True
    planner.pool.resize(drafted.blocks, 8)
    growing.tokens.append(1)
    assert planner.reserve([growing]) == [] and least_urgent in planner.running
    drafted.tokens.append(1)  # the block now holds a committed token, so it will not come back
    assert planner.reserve([growing]) == [growing] and least_urgent not in planner.running

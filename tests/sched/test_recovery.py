"""Lost workers, resumed requests and scaling, in a simulation."""

import msgspec
import pytest

from outrider.protocol import messages as m
from tests.sched.test_scheduler import assert_nothing_is_held, request
from tests.support.simulation import Simulation, next_token, plain_reply


class CrashError(Exception):
    pass


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_request_that_keeps_killing_scorers_fails_alone(steps_in_flight):
    poison, others = m.RequestSpec(9, [99, 1, 2], 20), [request(id_, 4) for id_ in range(4)]

    def model(context):
        if context[0] == 99 and len(context) > 8:
            raise CrashError
        return next_token(context)

    simulation = Simulation(num_blocks=60, model=model, num_speculative_tokens=0, steps_in_flight=steps_in_flight)
    simulation.tell(m.Submit([*others, poison]))
    for _ in range(4):
        with pytest.raises(CrashError):
            simulation.deliver_all()
        simulation.replace("scorer/0")
    simulation.deliver_all()
    assert "scorers in a row" in simulation.events[9][-1].failure.message
    assert [simulation.tokens(spec.id) for spec in others] == [plain_reply(spec) for spec in others]
    assert_nothing_is_held(simulation)


def test_without_a_scorer_requests_fail_at_the_deadline_and_status_says_so():
    simulation = Simulation(recovery_timeout=10)
    simulation.tell(m.Submit([request(0, 4)]))
    simulation.kill("scorer/0")
    simulation.wait(9)
    assert simulation.status()["missing"] == ["scorer"] and not simulation.events[0]
    simulation.wait(2)
    simulation.tell(m.Submit([request(1, 4)]))
    simulation.deliver_all()
    assert all("no scorer for 10 s" in simulation.events[id_][0].failure.message for id_ in (0, 1))
    simulation.start("scorer/0", incarnation=1)
    simulation.deliver_all()
    simulation.tell(m.Submit([request(2, 4)]))
    simulation.deliver_all()
    assert simulation.status()["missing"] == [] and simulation.tokens(2) == plain_reply(request(2, 4))


@pytest.mark.parametrize("change", [{"capabilities": m.Capabilities("other", 4, True)}, {"weights_id": "other"}])
def test_a_scorer_that_would_give_other_replies_is_turned_away(change):
    simulation = Simulation()
    other = msgspec.structs.replace(simulation.ready, **change)
    simulation.start("scorer/0", simulation.kill("scorer/0") + 1, other)
    simulation.deliver_all()
    assert simulation.status()["missing"] == ["scorer"]
    assert (simulation.to_front[-1].address, simulation.to_front[-1].incarnation) == ("scorer/0", 1)


def test_a_reply_resumes_from_any_token_with_the_same_text():
    def run(spec):
        simulation = Simulation(num_speculative_tokens=0)
        simulation.tell(m.Submit([spec]))
        simulation.deliver_all()
        return [(event.tokens, event.text, event.finish_reason) for event in simulation.events[0]]

    whole = "".join(text for _, text, _ in run(request(0, 4)))
    spec = request(0, 4, stop=[whole[-5:-1]])
    calm = run(spec)
    assert calm[-1][2] == "stop" and calm[-2][1] == ""  # text is held back
    for cut in range(len(calm)):
        reply = [token for tokens, _, _ in calm[:cut] for token in tokens]
        assert run(msgspec.structs.replace(spec, reply=reply)) == calm[cut:]


def test_a_queue_asks_for_a_scorer_which_later_drains_before_it_leaves():
    simulation = Simulation(num_blocks=100, max_num_seqs=4, scale_up_delay=1, scale_down_delay=2)
    specs = [request(id_, 3, 2 if id_ < 4 else 40) for id_ in range(5)]
    simulation.tell(m.Submit(specs))
    simulation.wait(2)
    simulation.start("scorer/1")
    simulation.deliver_all(skip="scorer/0")
    assert m.ScaleUpRequest() in simulation.to_front and simulation.tokens(4) == plain_reply(specs[4])
    simulation.deliver_all()
    late = [request(id_, 3 + id_, 30) for id_ in range(5, 10)]
    simulation.tell(m.Submit(late[:2]))
    simulation.deliver_all(skip="scorer/1")
    simulation.wait(3)
    simulation.tell(m.Submit(late[2:]))
    simulation.deliver_all(skip="scorer/1")
    assert all(simulation.tokens(id_) for id_ in (7, 8, 9))
    assert not simulation.tokens(6) and m.Drained("scorer/1") not in simulation.to_front
    simulation.wait(3)
    simulation.deliver_all()
    assert m.Drained("scorer/1") in simulation.to_front
    assert [simulation.tokens(spec.id) for spec in late] == [plain_reply(spec) for spec in late]
    assert simulation.status()["cache"] == {"blocks": 100, "used_blocks": 0}

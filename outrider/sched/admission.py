"""Starts waiting requests, each on the scorer that suits it best."""

from collections.abc import Sequence

from outrider.sched.planning import Planner
from outrider.sched.request import Request
from outrider.sched.waiting import WaitingQueue

_TOLERATED_SURPLUS = 8  # running requests, beyond twice those of the least busy scorer


def admit_waiting(waiting: WaitingQueue, planners: Sequence[Planner]) -> None:
    """In order of urgency, until one finds no room. One whose prefix another is prefilling steps aside for it."""
    waiting.resume_deferred()
    while request := waiting.peek():
        for planner in _by_preference(request, planners):
            if other := planner.prefilling_prefix_of(request):
                waiting.defer(request, other, planner.num_shared(request, other))
                break
            if planner.admit():
                break
        else:
            return


def _by_preference(request: Request, planners: Sequence[Planner]) -> list[Planner]:
    """The scorer that holds most of its prefix goes first, unless it is much busier. Then the least busy one."""
    ordered = sorted(planners, key=lambda planner: len(planner.running))
    if len(ordered) > 1:
        bound = 2 * len(ordered[0].running) + _TOLERATED_SURPLUS
        near = [planner for planner in ordered if len(planner.running) <= bound]
        best = max(near, key=lambda each: (each.num_cached(request), bool(each.prefilling_prefix_of(request))))
        ordered.remove(best)
        ordered.insert(0, best)
    return ordered

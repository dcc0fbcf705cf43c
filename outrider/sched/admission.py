"""Chooses the scorer on which the first waiting request starts."""

from collections.abc import Sequence

from outrider.sched.planning import Planner
from outrider.sched.request import Request

_TOLERATED_SURPLUS = 8  # running requests, beyond twice those of the least busy scorer


def admit(request: Request, planners: Sequence[Planner]) -> bool:
    """The scorer that holds most of its prefix goes first, unless it is much busier. Then the least busy one."""
    ordered = sorted(planners, key=lambda planner: len(planner.running))
    if len(ordered) > 1:
        bound = 2 * len(ordered[0].running) + _TOLERATED_SURPLUS
        near = [planner for planner in ordered if len(planner.running) <= bound]
        best = max(near, key=lambda planner: (planner.num_cached(request), planner.is_reading_prefix_of(request)))
        if best.is_reading_prefix_of(request):
            return False
        ordered.remove(best)
        ordered.insert(0, best)
    return any(planner.admit() for planner in ordered)

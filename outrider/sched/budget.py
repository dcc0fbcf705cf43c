"""Decides what drafting may spend, by putting a price in tokens on rows and on time."""

from outrider.sched.costs import PassCosts
from outrider.sched.messages import Prices

_MEMORY = 0.95  # the weight that a running average keeps at each step
_MAX_PAUSE = 64  # steps
_TOLERATED_LOSS = 0.01  # the share of time that fruitless drafting may take


class DraftBudget:
    """A second is worth the tokens that it has lately delivered, so guesses must beat the running speed."""

    def __init__(self, costs: PassCosts, adaptive: bool) -> None:
        self.costs = costs
        self._adaptive = adaptive
        # Running sums over the steps that asked for drafts: the time that their tokens would have taken without.
        self._plain_seconds = self._spent_seconds = 0.0
        self._overhead = 0.0  # a step's time outside drafting and the pass
        self._num_steps_to_pause = 0

    @property
    def speedup(self) -> float:
        return self._plain_seconds / self._spent_seconds if self._spent_seconds else 1.0

    def prices(self, num_base_rows: int, num_spare_rows: int) -> Prices | None:
        """None when no draft is worth asking for."""
        if num_spare_rows <= 0:
            return None
        if not self._adaptive:
            return Prices([0.0] * num_spare_rows, second=0.0)
        if self._num_steps_to_pause:
            self._num_steps_to_pause -= 1
            return None
        second = max(1.0, self.speedup) * num_base_rows / self._plain_step(num_base_rows)
        rows = second * self.costs.row_seconds(num_base_rows, num_spare_rows)
        return Prices(rows[rows < 1].tolist(), second) if rows[0] < 1 else None

    def observe_pass(self, num_rows: int, scorer_seconds: float, step_seconds: float) -> None:
        self.costs.observe(num_rows, scorer_seconds)
        self._overhead += (1 - _MEMORY) * (min(step_seconds - scorer_seconds, scorer_seconds) - self._overhead)

    def observe_drafting(self, num_base_rows: int, num_rows: int, num_accepted: int, draft_seconds: float) -> None:
        """While drafting loses time, pauses it for long enough that the loss stays small."""
        plain = self._plain_step(num_base_rows)
        # A drafter's reading of a long prompt is spent once and says nothing of the steps to come.
        spent = self._plain_step(num_rows) + min(draft_seconds, 2 * plain)
        self._plain_seconds = _MEMORY * self._plain_seconds + plain * (1 + num_accepted / num_base_rows)
        self._spent_seconds = _MEMORY * self._spent_seconds + spent
        if not num_accepted and self._spent_seconds > 5 * spent:
            self._num_steps_to_pause = min(_MAX_PAUSE, int(max(0.0, 1 / self.speedup - 1) / _TOLERATED_LOSS))

    def _plain_step(self, num_rows: int) -> float:
        return self.costs.seconds(num_rows) + max(0.0, self._overhead)

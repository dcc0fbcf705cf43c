"""Decides what drafting may spend, by pricing verification and time in output tokens."""

from outrider.pass_costs import PassCosts
from outrider.protocol.messages import Prices

_MEMORY = 0.95  # the weight that a running average keeps at each step
_MAX_PAUSE = 64  # steps
_TOLERATED_LOSS = 0.01  # the share of time that fruitless drafting may take


class DraftBudget:
    """Drafts only if the expected accepted tokens per second beat the current throughput."""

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

    def prices(self, num_base_tokens: int, num_spare_tokens: int) -> Prices | None:
        """None when no draft is worth asking for."""
        if num_spare_tokens <= 0:
            return None
        if not self._adaptive:
            return Prices([0.0] * num_spare_tokens, per_second=0.0, is_free=True)
        if self._num_steps_to_pause:
            self._num_steps_to_pause -= 1
            return None
        per_second = max(1.0, self.speedup) * num_base_tokens / self._plain_step(num_base_tokens)
        prices = per_second * self.costs.token_seconds(num_base_tokens, num_spare_tokens)
        return Prices(prices[prices < 1].tolist(), per_second) if prices[0] < 1 else None

    def observe_pass(self, num_tokens: int, scorer_seconds: float, step_seconds: float) -> None:
        self.costs.observe(num_tokens, scorer_seconds)
        self._overhead += (1 - _MEMORY) * (min(step_seconds - scorer_seconds, scorer_seconds) - self._overhead)

    def observe_drafting(self, num_base_tokens: int, num_tokens: int, num_accepted: int, draft_seconds: float) -> None:
        """While drafting loses time, pauses it for long enough that the loss stays small."""
        plain = self._plain_step(num_base_tokens)
        # A drafter's prefill of a long prompt happens once and says nothing of the steps to come.
        spent = self._plain_step(num_tokens) + min(draft_seconds, 2 * plain)
        self._plain_seconds = _MEMORY * self._plain_seconds + plain * (1 + num_accepted / num_base_tokens)
        self._spent_seconds = _MEMORY * self._spent_seconds + spent
        if not num_accepted and self._spent_seconds > 5 * spent:
            self._num_steps_to_pause = min(_MAX_PAUSE, int(max(0.0, 1 / self.speedup - 1) / _TOLERATED_LOSS))

    def _plain_step(self, num_tokens: int) -> float:
        return self.costs.seconds(num_tokens) + max(0.0, self._overhead)

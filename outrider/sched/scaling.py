"""Asks for another scorer while requests queue, and drains one that is no longer needed."""

from outrider.sched.context import Context
from outrider.sched.lane import Lane
from outrider.sched.messages import FRONT, Crowded, Drained


class Scaling:
    def __init__(self, context: Context) -> None:
        self.draining: Lane | None = None  # it is given no new requests
        self._context = context
        self._queued_since: float | None = None
        self._slack_since: float | None = None

    def review(self, lanes: list[Lane]) -> Lane | None:
        """Returns a lane that has drained, and whose scorer is about to be stopped."""
        spec = self._context.spec
        if spec.scale_up_delay is None:
            return None
        now = self._context.clock()
        if not self._context.waiting.peek():  # deferred requests have no use for another scorer
            self._queued_since = None
        elif self._queued_since is None:
            self._queued_since = now
        elif now > self._queued_since + spec.scale_up_delay:
            self._queued_since = now
            self._context.send(FRONT, Crowded())
        extras = [lane for lane in lanes if lane.address not in spec.workers]
        if not extras or not self._can_spare_one(lanes):
            self._slack_since = self.draining = None
        elif self._slack_since is None:
            self._slack_since = now
        elif now > self._slack_since + spec.scale_down_delay:
            lane = self.draining = self.draining or min(extras, key=lambda lane: len(lane.planner.running))
            if not lane.planner.running:
                self._slack_since = self.draining = None
                self._context.send(FRONT, Drained(lane.address))
                return lane
        return None

    def _can_spare_one(self, lanes: list[Lane]) -> bool:
        """The others would be half full at most, so that losing one does not bring the queue back."""
        if self._context.waiting or len(lanes) == 1:
            return False
        num_running = sum(len(lane.planner.running) for lane in lanes)
        num_used_blocks = sum(lane.planner.pool.num_used for lane in lanes)
        num_blocks = min(lane.planner.pool.num_blocks for lane in lanes)
        fullness = max(num_running / self._context.spec.max_num_seqs, num_used_blocks / num_blocks)
        return fullness <= (len(lanes) - 1) / 2

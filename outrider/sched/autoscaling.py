"""Asks for another scorer while requests queue, and drains one that is no longer needed."""

from outrider.protocol.messages import FRONT, Drained, ScaleUpRequest
from outrider.sched.context import Context
from outrider.sched.replica import ReplicaScheduler


class Autoscaler:
    def __init__(self, context: Context) -> None:
        self.draining: ReplicaScheduler | None = None  # it is given no new requests
        self._context = context
        self._queued_since: float | None = None
        self._slack_since: float | None = None

    def review(self, replicas: list[ReplicaScheduler]) -> ReplicaScheduler | None:
        """Returns a replica that has drained, and whose scorer is about to be stopped."""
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
            self._context.send(FRONT, ScaleUpRequest())
        extras = [replica for replica in replicas if replica.address not in spec.workers]
        if not extras or not self._can_spare_one(replicas):
            self._slack_since = self.draining = None
        elif self._slack_since is None:
            self._slack_since = now
        elif now > self._slack_since + spec.scale_down_delay:
            replica = self.draining = self.draining or min(extras, key=lambda replica: len(replica.planner.running))
            if not replica.planner.running:
                self._slack_since = self.draining = None
                self._context.send(FRONT, Drained(replica.address))
                return replica
        return None

    def _can_spare_one(self, replicas: list[ReplicaScheduler]) -> bool:
        """The others would be half full at most, so that losing one does not bring the queue back."""
        if self._context.waiting or len(replicas) == 1:
            return False
        num_running = sum(len(replica.planner.running) for replica in replicas)
        num_used_blocks = sum(replica.planner.pool.num_used for replica in replicas)
        num_blocks = min(replica.planner.pool.num_blocks for replica in replicas)
        fullness = max(num_running / self._context.spec.max_num_seqs, num_used_blocks / num_blocks)
        return fullness <= (len(replicas) - 1) / 2

"""The scheduler's record of one proposer."""

from collections.abc import Iterable

from outrider.protocol import messages as m
from outrider.sched.deltas import RequestDeltas
from outrider.sched.hidden_states import HiddenStateTracker
from outrider.sched.request import Request


class ProposerClient:
    def __init__(self, address: str, ready: m.ProposerReady) -> None:
        self.address = address
        self.drafters = ready.drafters
        self.hidden_states = HiddenStateTracker(ready.hidden_state_need)
        self.is_late = False  # it is asked for nothing more until it answers
        self._deltas = RequestDeltas(with_grammar=True)

    def draft_request(self, request: Request) -> m.DraftRequest:
        return m.DraftRequest(self._deltas.update(request), request.max_draft_depth, self.hidden_states[request])

    def preload(self, requests: Iterable[Request]) -> m.Preload | None:
        updates = [self._deltas.update(each) for each in requests if each.grammar and each not in self._deltas]
        return m.Preload(updates) if updates else None

    def forget(self, requests: list[Request]) -> m.FinishedRequests | None:
        never_drafted = [each for each in requests if self.hidden_states.forget(each) and each not in self._deltas]
        updates = self._deltas.forget(requests) + [m.RequestUpdate(each.key, []) for each in never_drafted]
        return m.FinishedRequests(updates) if updates else None

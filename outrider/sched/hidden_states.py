"""Hidden states go straight from scorer to proposer. The scheduler only keeps count, and says which ones to send."""

from dataclasses import dataclass

from outrider.protocol.messages import MAX_UNVERIFIED, Drafts, HiddenStateNeed, HiddenStatesSent
from outrider.sched.planning import ScheduledRequest
from outrider.sched.request import Request

# In tokens. The scorer keeps all hidden states, so whatever is held back now can be sent later.
_MAX_CATCH_UP = 2048  # in one step, beyond the tokens that it computes
_MAX_BACKLOG = 16384  # at the proposer; past it, only requests whose draft head keeps up get more


@dataclass(slots=True)
class _Sent:
    first_uncomputed: int
    end: int
    step: int | None = None


class HiddenStateTracker:
    """What one proposer has been sent."""

    def __init__(self, need: HiddenStateNeed) -> None:
        self._need = need
        self._sent: dict[int, _Sent] = {}

    def __getitem__(self, request: Request) -> HiddenStatesSent | None:
        sent = self._sent.get(request.key)
        return HiddenStatesSent(sent.step, sent.end) if sent else None

    def plan(self, batch: list[ScheduledRequest]) -> dict[int, tuple[int, int]]:
        """By request, the first position to send and the one to stop before."""
        if self._need == "none":
            return {}
        backlog = sum(sent.end - sent.first_uncomputed for sent in self._sent.values())
        num_spare = min(_MAX_CATCH_UP + sum(each.num_tokens for each in batch), _MAX_BACKLOG - backlog)
        ranges = {}
        for scheduled in batch:
            request, end = scheduled.request, scheduled.end_position + len(scheduled.draft)
            # A prefix that the scorer had, the proposer most likely has too. If not, it says so.
            sent = self._sent.setdefault(request.key, _Sent(*[request.num_cached_tokens or 0] * 2))
            if self._need == "last":
                first = scheduled.end_position - 1 if scheduled.end_position == len(request.tokens) else end
            else:
                keeps_up = sent.end - sent.first_uncomputed < MAX_UNVERIFIED
                own_share = min(scheduled.num_tokens, MAX_UNVERIFIED) * keeps_up
                first, end = sent.end, min(end, sent.end + max(num_spare, own_share))
            if first < min(end, scheduled.end_position):
                ranges[request.key] = first, end
                num_spare -= end - first
        return ranges

    def on_commit(self, request: Request, step: int, end: int) -> None:
        """Of a step that was to send hidden states up to `end`."""
        sent = self._sent[request.key]
        sent.step, sent.end = step, min(end, request.num_computed)

    def on_drafts(self, drafts: Drafts) -> None:
        for key, read in drafts.hidden_states_read.items():
            if sent := self._sent.get(key):
                sent.first_uncomputed = read.first_uncomputed
                if read.resend_from is not None:
                    sent.step, sent.end = None, read.resend_from

    def forget(self, request: Request) -> bool:
        """Whether the proposer may hold any of its hidden states."""
        return self._sent.pop(request.key, None) is not None

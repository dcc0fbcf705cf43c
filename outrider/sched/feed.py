"""Features go straight from scorer to proposer. The scheduler only keeps count, and says which ones to send."""

from dataclasses import dataclass

from outrider.sched.messages import MAX_UNSETTLED, Drafts, FeatureNeed, Fed
from outrider.sched.planning import Grant
from outrider.sched.request import Request

# In rows. The scorer keeps all features, so whatever is held back now can be sent later.
_MAX_CATCH_UP = 2048  # in one step, beyond the rows that it computes
_MAX_UNREAD = 16384  # at the proposer; past it, only requests that are being read get more


@dataclass(slots=True)
class _Sent:
    first_unread: int
    end: int
    step: int | None = None


class Feed:
    """What one proposer has been sent."""

    def __init__(self, need: FeatureNeed) -> None:
        self._need = need
        self._sent: dict[int, _Sent] = {}

    def __getitem__(self, request: Request) -> Fed | None:
        sent = self._sent.get(request.key)
        return Fed(sent.step, sent.end) if sent else None

    def plan(self, grants: list[Grant]) -> dict[int, tuple[int, int]]:
        """By request, the first position to send and the one to stop before."""
        if self._need == "none":
            return {}
        num_unread = sum(sent.end - sent.first_unread for sent in self._sent.values())
        num_spare = min(_MAX_CATCH_UP + sum(grant.num_rows for grant in grants), _MAX_UNREAD - num_unread)
        ranges = {}
        for grant in grants:
            request, end = grant.request, grant.end_position + len(grant.draft)
            # A prefix that the scorer had, the proposer most likely has too. If not, it says so.
            sent = self._sent.setdefault(request.key, _Sent(*[request.num_cached_tokens or 0] * 2))
            if self._need == "last":
                first = grant.end_position - 1 if grant.end_position == len(request.tokens) else end
            else:
                own_share = min(grant.num_rows, MAX_UNSETTLED) * (sent.end - sent.first_unread < MAX_UNSETTLED)
                first, end = sent.end, min(end, sent.end + max(num_spare, own_share))
            if first < min(end, grant.end_position):
                ranges[request.key] = first, end
                num_spare -= end - first
        return ranges

    def note(self, request: Request, step: int, end: int) -> None:
        """The verdict is settled for a step that was to send features up to `end`."""
        sent = self._sent[request.key]
        sent.step, sent.end = step, min(end, request.num_computed)

    def hear(self, drafts: Drafts) -> None:
        for key, (first_unread, first_lacking) in drafts.reading.items():
            if sent := self._sent.get(key):
                sent.first_unread = first_unread
                if first_lacking is not None:
                    sent.step, sent.end = None, first_lacking

    def forget(self, request: Request) -> bool:
        """Whether the proposer may hold any of its features."""
        return self._sent.pop(request.key, None) is not None

"""Features go straight from scorer to proposer. The scheduler only keeps count, and says which ones to send."""

from outrider.sched.messages import MAX_FEATURE_ROWS, FeatureNeed, Fed
from outrider.sched.request import Request


class Feed:
    """What one proposer has been sent."""

    def __init__(self, need: FeatureNeed) -> None:
        self._need = need
        self._fed: dict[int, Fed] = {}

    def __getitem__(self, request: Request) -> Fed | None:
        return self._fed.get(request.key)

    def first_wanted(self, request: Request, end_position: int) -> int | None:
        """The position from which a step that computes up to `end_position` should send features, if it should."""
        if self._need == "none":
            return None
        # A prefix that the scorer had, the proposer most likely has too. If not, it says so.
        fed = self._fed.setdefault(request.key, Fed(step=0, end=request.num_cached_tokens or 0))
        if self._need == "last":
            return end_position - 1 if end_position == len(request.tokens) else None
        return fed.end if fed.end < end_position else None

    def note(self, request: Request, step: int, first: int) -> None:
        """The step's verdict is settled."""
        self._fed[request.key] = Fed(step, min(first + MAX_FEATURE_ROWS, request.num_computed))

    def rewind(self, first_lacking: dict[int, int]) -> None:
        for key in first_lacking.keys() & self._fed.keys():
            self._fed[key] = Fed(step=0, end=first_lacking[key])

    def forget(self, request: Request) -> bool:
        """Whether the proposer may hold any of its features."""
        return self._fed.pop(request.key, None) is not None

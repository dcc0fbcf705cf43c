"""The requests that wait for a scorer."""

import heapq

from outrider.sched.request import Request


class WaitingQueue:
    """Most urgent first. They hold no KV cache blocks."""

    def __init__(self) -> None:
        self._heap: list[Request] = []  # it may also hold discarded requests, though never at its top
        self._members: set[Request] = set()
        self._deferred: dict[Request, tuple[Request, int]] = {}

    def __len__(self) -> int:
        return len(self._members) + len(self._deferred)

    def defer(self, request: Request, other: Request, num_tokens: int) -> None:
        """Takes the request out of line until `other` has computed this many tokens, or has stopped prefilling."""
        self.discard(request)
        self._deferred[request] = other, num_tokens

    def resume_deferred(self) -> None:
        for request, (other, num_tokens) in list(self._deferred.items()):
            if other.num_computed >= num_tokens or other.num_uncomputed <= 1 or not other.blocks:
                del self._deferred[request]
                self.push(request)

    def push(self, request: Request) -> None:
        self._members.add(request)
        heapq.heappush(self._heap, request)

    def peek(self) -> Request | None:
        return self._heap[0] if self._heap else None

    def pop(self) -> Request:
        request = self._heap[0]
        self.discard(request)
        return request

    def discard(self, request: Request) -> None:
        """The heap is rebuilt only once half of it has gone, so many cancels take linear time."""
        self._members.discard(request)
        self._deferred.pop(request, None)
        if len(self._heap) > 2 * len(self._members):
            self._heap = list(self._members)
            heapq.heapify(self._heap)
        while self._heap and self._heap[0] not in self._members:
            heapq.heappop(self._heap)

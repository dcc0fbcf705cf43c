"""The one rule that plans a step: a request needs `known + drafted - computed` rows, under one budget."""

import bisect
import heapq
from dataclasses import dataclass

from outrider.sched.blocks import BlockPool
from outrider.sched.draft import NO_DRAFT, Draft
from outrider.sched.prefixes import PrefixCache
from outrider.sched.request import Request


@dataclass(slots=True)
class Grant:
    """Rows for a request's committed tokens from `first_position` up to `end_position`, and for its draft."""

    request: Request
    first_position: int
    end_position: int
    draft: Draft = NO_DRAFT

    @property
    def num_rows(self) -> int:
        return self.end_position - self.first_position + len(self.draft)


class Queue:
    """Requests that hold no cache, most urgent first."""

    def __init__(self) -> None:
        self._heap: list[Request] = []  # it may also hold discarded requests, though never at its top
        self._members: set[Request] = set()
        self._deferred: dict[Request, tuple[Request, int]] = {}

    def __len__(self) -> int:
        return len(self._members) + len(self._deferred)

    def defer(self, request: Request, leader: Request, num_tokens: int) -> None:
        """Takes the request out of line until `leader` has computed this many tokens, or has stopped prefilling."""
        self.discard(request)
        self._deferred[request] = leader, num_tokens

    def resume_deferred(self) -> None:
        for request, (leader, num_tokens) in list(self._deferred.items()):
            if leader.num_computed >= num_tokens or leader.num_uncomputed <= 1 or not leader.blocks:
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


class Planner:
    """The requests that hold cache blocks on one scorer."""

    def __init__(
        self,
        pool: BlockPool,
        waiting: Queue,
        max_rows: int,
        max_running: int,
        prefixes: PrefixCache | None = None,
        paged: bool = True,
    ) -> None:
        self.pool = pool
        self.prefixes = prefixes or PrefixCache(pool)
        self.max_rows = max_rows
        self.running: list[Request] = []  # most urgent first
        self._waiting = waiting
        self._max_running = max_running
        self._headroom = pool.block_size if paged else 0  # in slots; a request never outgrows an unpaged block
        self._moves: list[tuple[int, int]] = []

    def idle(self) -> list[Request]:
        return [request for request in self.running if not request.in_flight]

    def num_cached(self, request: Request) -> int:
        return self.prefixes.num_cached(request.lease, request.max_cached_tokens)

    def prefilling_prefix_of(self, request: Request) -> Request | None:
        """A running request that is about to compute tokens which this one needs, as a sample of its prompt would."""
        for other in self.running:
            if other.num_uncomputed > 1 and self.prefixes.will_gain(
                request.lease, request.max_cached_tokens, other.lease
            ):
                return other
        return None

    def num_shared(self, request: Request, other: Request) -> int:
        return self.prefixes.num_shared(request.lease, request.max_cached_tokens, other.lease)

    def admit(self) -> bool:
        """Starts the first waiting request, if the cache holds all its tokens and still lets each other one grow."""
        request = self._waiting.peek()
        if request is None or len(self.running) >= self._max_running:
            return False
        if sum(other.num_uncomputed - 1 for other in self.running) >= self.max_rows:  # enough prompt to read
            return False
        room = self.prefixes.room(request.lease, request.max_cached_tokens)
        if room < len(request.tokens) + len(self.running) * self._headroom:
            return False
        request.num_computed = self.prefixes.start(request.lease, request.max_cached_tokens)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_computed
        self.pool.resize(request.blocks, len(request.tokens))
        bisect.insort(self.running, self._waiting.pop())
        return True

    def reserve(self, requests: list[Request]) -> list[Request]:
        """Those of the idle `requests` that have, or can be given, blocks for all their committed tokens."""
        return [request for request in requests if request.blocks and self._make_room(request)]

    def plan(self, requests: list[Request], drafts: dict[int, Draft]) -> list[Grant]:
        """Committed tokens get rows and blocks first. Drafts share what is left, so they never preempt."""
        grants: list[Grant] = []
        num_spare_rows = self.max_rows
        # Shortest first, so that a long prompt is read in the rows that the streams leave.
        for request in sorted(self.reserve(requests), key=lambda request: request.num_uncomputed):
            if num_spare_rows:
                end = request.num_computed + min(request.num_uncomputed, num_spare_rows)
                grants.append(Grant(request, request.num_computed, end))
                request.in_flight = True
                num_spare_rows -= grants[-1].num_rows
        self._add_drafts([grant for grant in grants if grant.request.max_draft_depth], drafts, num_spare_rows)
        return grants

    def settle(self, grant: Grant, path: list[int]) -> None:
        """Keeps the rows of the accepted guesses. The others are forgotten by lowering a counter."""
        request, first = grant.request, grant.end_position
        self._moves += self.pool.compaction(request.blocks, first, [first + guess for guess in path])
        request.num_computed = first + len(path)
        # Only shrinks: a block for the newest token may take a preemption, which is for the next plan to decide.
        self.pool.resize(request.blocks, min(len(request.tokens), len(request.blocks) * self.pool.block_size))

    def publish(self, request: Request) -> None:
        """Offers its settled rows to others. Their moves may be pending, but go ahead of any step that reads them."""
        self.prefixes.publish(request.lease, request.num_computed)

    def take_moves(self) -> list[tuple[int, int]]:
        """They go with the next step, so they are made before any block that they touch is written again."""
        moves, self._moves = self._moves, []
        return moves

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.prefixes.release(request.lease)
        request.num_computed, request.in_flight = 0, False

    def _make_room(self, request: Request) -> bool:
        """Preempts less urgent requests if need be. Without any, the request waits for blocks to come free."""
        while self.pool.room(request.blocks) < len(request.tokens):
            victim = self.idle()[-1]
            if victim is request or self._drafts_hold_blocks():
                return False
            self.release(victim)
            self._waiting.push(victim)
        self.pool.resize(request.blocks, len(request.tokens))
        return True

    def _drafts_hold_blocks(self) -> bool:
        """Those of another step in flight, which come free with its verdicts."""
        size = self.pool.block_size
        return any(
            request.in_flight and (len(request.blocks) - 1) * size >= len(request.tokens) for request in self.running
        )

    def _add_drafts(self, grants: list[Grant], drafts: dict[int, Draft], num_spare_rows: int) -> None:
        """One guess at a time in turn: whether a guess is verified must not depend on the guesses after it."""
        sizes = {grant.request.key: 0 for grant in grants}
        growing = [grant for grant in grants if drafts.get(grant.request.key)]
        while growing:
            still_growing = []
            for grant in growing:
                key, blocks = grant.request.key, grant.request.blocks
                num_slots = grant.end_position + sizes[key] + 1
                if num_spare_rows and sizes[key] < len(drafts[key]) and num_slots <= self.pool.room(blocks):
                    self.pool.resize(blocks, num_slots)
                    sizes[key] += 1
                    num_spare_rows -= 1
                    still_growing.append(grant)
                else:
                    grant.draft = drafts[key].prefix(sizes[key])
            growing = still_growing

"""Shares out one scorer's token budget and KV cache blocks.

A request needs `len(tokens) + len(draft) - num_computed` tokens, whether it prefills, decodes, verifies or resumes.
"""

import bisect
from dataclasses import dataclass

from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.prefix_cache import PrefixCache
from outrider.protocol.draft import NO_DRAFT, Draft
from outrider.sched.request import Request
from outrider.sched.waiting import WaitingQueue


@dataclass(slots=True)
class ScheduledRequest:
    """Its part of a forward pass: the committed tokens from `first_position` up to `end_position`, and its draft."""

    request: Request
    first_position: int
    end_position: int
    draft: Draft = NO_DRAFT

    @property
    def num_tokens(self) -> int:
        return self.end_position - self.first_position + len(self.draft)


class Planner:
    def __init__(
        self,
        pool: BlockPool,
        waiting: WaitingQueue,
        max_num_tokens: int,
        max_running: int,
        prefix_cache: PrefixCache | None = None,
        paged: bool = True,
    ) -> None:
        self.pool = pool
        self.prefix_cache = prefix_cache or PrefixCache(pool)
        self.max_num_tokens = max_num_tokens
        self.running: list[Request] = []  # most urgent first
        self._waiting = waiting
        self._max_running = max_running
        self._headroom = pool.block_size if paged else 0  # in slots; a request never outgrows an unpaged block
        self._moves: list[tuple[int, int]] = []

    def idle(self) -> list[Request]:
        return [request for request in self.running if not request.in_flight]

    def num_cached(self, request: Request) -> int:
        return self.prefix_cache.num_cached(request.block_table, request.max_cached_tokens)

    def prefilling_prefix_of(self, request: Request) -> Request | None:
        """A running request that is about to compute tokens which this one needs, as a sample of its prompt would."""
        table, limit = request.block_table, request.max_cached_tokens
        prefilling = (other for other in self.running if other.num_uncomputed > 1)
        return next((each for each in prefilling if self.prefix_cache.will_hit(table, limit, each.block_table)), None)

    def num_shared(self, request: Request, other: Request) -> int:
        return self.prefix_cache.num_shared(request.block_table, request.max_cached_tokens, other.block_table)

    def admit(self) -> bool:
        """Starts the first waiting request, if the cache holds all its tokens and still lets each other one grow."""
        request = self._waiting.peek()
        if request is None or len(self.running) >= self._max_running:
            return False
        if sum(other.num_uncomputed - 1 for other in self.running) >= self.max_num_tokens:  # a step's worth to prefill
            return False
        room = self.prefix_cache.room(request.block_table, request.max_cached_tokens)
        if room < len(request.tokens) + len(self.running) * self._headroom:
            return False
        request.num_computed = self.prefix_cache.start(request.block_table, request.max_cached_tokens)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_computed
        self.pool.resize(request.blocks, len(request.tokens))
        bisect.insort(self.running, self._waiting.pop())
        return True

    def reserve(self, requests: list[Request]) -> list[Request]:
        """Those of the idle `requests` that have, or can be given, blocks for all their committed tokens."""
        return [request for request in requests if request.blocks and self._make_room(request)]

    def plan(self, requests: list[Request], drafts: dict[int, Draft]) -> list[ScheduledRequest]:
        """Committed tokens get the budget and the blocks first. Drafts share what is left, so they never preempt."""
        batch: list[ScheduledRequest] = []
        budget = self.max_num_tokens
        # Shortest first, so that a long prefill takes only what the decoding requests leave.
        for request in sorted(self.reserve(requests), key=lambda request: request.num_uncomputed):
            if budget:
                end = request.num_computed + min(request.num_uncomputed, budget)
                batch.append(ScheduledRequest(request, request.num_computed, end))
                request.in_flight = True
                budget -= batch[-1].num_tokens
        self._add_drafts([scheduled for scheduled in batch if scheduled.request.max_draft_depth], drafts, budget)
        return batch

    def keep_accepted(self, scheduled: ScheduledRequest, path: list[int]) -> None:
        """Keeps the KV cache slots of the accepted draft tokens. `num_computed` stops before the others."""
        request, first = scheduled.request, scheduled.end_position
        self._moves += self.pool.compaction(request.blocks, first, [first + index for index in path])
        request.num_computed = first + len(path)
        # Only shrinks: a block for the newest token may take a preemption, which is for the next plan to decide.
        self.pool.resize(request.blocks, min(len(request.tokens), len(request.blocks) * self.pool.block_size))

    def publish(self, request: Request) -> None:
        """Adds its full blocks to the prefix cache. Their moves may be pending, but run before any step reads them."""
        self.prefix_cache.publish(request.block_table, request.num_computed)

    def take_moves(self) -> list[tuple[int, int]]:
        """They go with the next step, so they are made before any block that they touch is written again."""
        moves, self._moves = self._moves, []
        return moves

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.prefix_cache.release(request.block_table)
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
        """Those of another step in flight, which come free when it commits."""
        size = self.pool.block_size
        return any(each.in_flight and (len(each.blocks) - 1) * size >= len(each.tokens) for each in self.running)

    def _add_drafts(self, batch: list[ScheduledRequest], drafts: dict[int, Draft], budget: int) -> None:
        """One token at a time in turn: whether a draft token is verified must not depend on those after it."""
        sizes = {scheduled.request.key: 0 for scheduled in batch}
        growing = [scheduled for scheduled in batch if drafts.get(scheduled.request.key)]
        while growing:
            still_growing = []
            for scheduled in growing:
                key, blocks = scheduled.request.key, scheduled.request.blocks
                num_slots = scheduled.end_position + sizes[key] + 1
                if budget and sizes[key] < len(drafts[key]) and num_slots <= self.pool.room(blocks):
                    self.pool.resize(blocks, num_slots)
                    sizes[key] += 1
                    budget -= 1
                    still_growing.append(scheduled)
                else:
                    scheduled.draft = drafts[key].prefix(sizes[key])
            growing = still_growing

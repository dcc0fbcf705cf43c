"""The steps in flight on one scorer."""

from collections.abc import Iterator
from dataclasses import dataclass

from outrider.sched.blocks import BlockPool
from outrider.sched.budget import DraftBudget
from outrider.sched.context import Context, ProposerLink
from outrider.sched.copies import Copies
from outrider.sched.costs import PassCosts
from outrider.sched.draft import Draft
from outrider.sched.messages import (
    DraftCall,
    DraftItem,
    Drafts,
    Forget,
    Progress,
    ScoreCall,
    ScoreItem,
    ScorerReady,
    Verdicts,
)
from outrider.sched.planning import Grant, Planner
from outrider.sched.request import Request
from outrider.sched.states import prefix_cache

_SUSPECT_CRASHES = 2  # from then on a request is scored alone, so that a further crash is known to be its own


@dataclass
class _Drafting:
    requests: list[Request]
    proposer: ProposerLink
    started: float


@dataclass
class _Scoring:
    grants: dict[int, Grant]
    started: float
    proposer: ProposerLink | None
    features: dict[int, tuple[int, int]]
    draft_seconds: float | None  # None if no draft was asked for

    def unfinished(self) -> list[Request]:
        return [grant.request for grant in self.grants.values() if not grant.request.finish_reason]


class Lane:
    def __init__(self, address: str, scorer: ScorerReady, context: Context) -> None:
        spec, capabilities = context.spec, scorer.capabilities
        self.address = address
        self.copies = Copies(with_grammar=False)
        pool = BlockPool(scorer.num_blocks, capabilities.block_size, scorer.max_idle_blocks)
        prefixes = prefix_cache(pool, scorer.num_states, scorer.max_idle_states)
        self.planner = Planner(
            pool, context.waiting, spec.max_num_batched_tokens, spec.max_num_seqs, prefixes, capabilities.paged
        )
        self._context = context
        self._trees = capabilities.trees and spec.adaptive
        self._max_draft_size = spec.num_speculative_tokens
        if capabilities.max_draft_size is not None:
            self._max_draft_size = min(self._max_draft_size, capabilities.max_draft_size)
        self._budget = DraftBudget(PassCosts(scorer.pass_seconds, spec.max_num_batched_tokens), spec.adaptive)
        self._drafting: dict[int, _Drafting] = {}
        self._scoring: dict[int, _Scoring] = {}

    def advance(self, proposer: ProposerLink | None) -> None:
        """Starts steps while there is room for them."""
        for step, drafting in list(self._drafting.items()):
            if self._context.clock() > drafting.started + self._context.spec.draft_deadline:
                drafting.proposer.is_late = True
            if drafting.proposer.is_late:
                self.on_drafts(Drafts(step, {}))
        if proposer and proposer.is_late:
            proposer = None
        while len(self._drafting) + len(self._scoring) < self._context.spec.steps_in_flight:
            requests = self._next_batch()
            if not (proposer and self._draft(requests, proposer)) and not self._score(requests, proposer):
                break

    def forget(self, requests: list[Request]) -> Forget | None:
        return Forget(updates) if (updates := self.copies.forget(requests)) else None

    def abandon_steps(self) -> list[Request]:
        """Gives up on the verdicts that are due, and returns the requests that waited for them."""
        steps, self._scoring = self._scoring.values(), {}
        return [request for step in steps for request in step.unfinished()]

    def replay(self, requests: list[Request]) -> None:
        self._context.stats.totals["replays"] += len(requests)
        for request in requests:
            self.planner.release(request)
            self._context.waiting.push(request)

    def on_drafts(self, message: Drafts) -> None:
        if drafting := self._drafting.pop(message.step, None):
            seconds = self._context.clock() - drafting.started
            self._context.stats.seconds["drafting"] += seconds
            self._context.stats.ahead_hits.update(message.ahead_hits)
            for request in drafting.requests:
                request.in_flight = False
            requests = [request for request in drafting.requests if not request.finish_reason]
            drafting.proposer.feed.hear(message)
            self._score(requests, drafting.proposer, message.drafts, seconds)

    def on_verdicts(self, message: Verdicts) -> Iterator[tuple[Request, Progress]]:
        step = self._scoring.pop(message.step, None)
        if step is None:
            return
        if len(step.grants) > 1 and all(verdict.failure for verdict in message.verdicts):  # one may have spoilt it
            for request in step.unfinished():
                request.num_crashes = max(request.num_crashes, _SUSPECT_CRASHES)
            self.replay(step.unfinished())
            return
        self._learn(step, message)
        stats = self._context.stats
        for verdict in message.verdicts:
            grant = step.grants[verdict.key]
            request = grant.request
            if request.finish_reason:  # cancelled meanwhile
                continue
            request.in_flight = False
            was_reading = request.num_output_tokens == 0
            progress = request.commit(verdict, len(grant.draft))
            delivered = verdict.path[: len(progress.tokens)]
            self.planner.settle(grant, delivered)
            if not verdict.failure:
                self.planner.publish(request)
                if step.proposer and request.key in step.features:
                    step.proposer.feed.note(request, message.step, step.features[request.key][1])
            if verdict.failure and not request.finish_reason:
                request.fail(verdict.failure)
            stats.totals["generation_tokens"] += len(progress.tokens)
            if was_reading and progress.tokens:
                stats.totals["prompt_tokens"] += len(request.spec.prompt)
                if self.planner.prefixes.is_enabled:
                    stats.totals["prefix_cache_queries"] += len(request.spec.prompt)
                    stats.totals["prefix_cache_hits"] += progress.num_cached_tokens
            if grant.draft and step.proposer:
                stats.count_draft(grant.draft, delivered, step.proposer.drafters)
            yield request, progress

    def _next_batch(self) -> list[Request]:
        """With several steps in flight, each takes an even share of the running requests."""
        if suspects := [request for request in self.planner.running if request.num_crashes >= _SUSPECT_CRASHES]:
            return [] if self._drafting or self._scoring else self.planner.reserve(suspects[:1])
        num_running = len(self.planner.running)
        share = -(-num_running // self._context.spec.steps_in_flight)
        # Before drafting: a request that waits for blocks must stay idle, so that another can preempt it.
        requests = self.planner.reserve(self.planner.idle()[:share])
        self._context.stats.totals["preemptions"] += num_running - len(self.planner.running)
        return requests

    def _draft(self, requests: list[Request], proposer: ProposerLink) -> bool:
        max_size = self._max_draft_size
        decoding = [request for request in requests if request.max_draft_depth]
        num_base_rows = sum(request.num_uncomputed for request in requests)
        num_spare_rows = min(self.planner.max_rows - num_base_rows, max_size * len(decoding))
        prices = self._budget.prices(num_base_rows, num_spare_rows)
        if prices is None:
            return False
        for request in requests:
            request.in_flight = True
        step = next(self._context.step_ids)
        self._drafting[step] = _Drafting(requests, proposer, self._context.clock())
        items = [
            DraftItem(proposer.copies.update(each), each.max_draft_depth, proposer.feed[each]) for each in decoding
        ]
        ahead = self._context.spec.steps_in_flight > 1 and len(self.planner.running) == 1
        self._context.send(proposer.address, DraftCall(step, items, max_size, self._trees, prices, ahead))
        return True

    def _score(
        self,
        requests: list[Request],
        proposer: ProposerLink | None,
        drafts: dict[int, Draft] | None = None,
        draft_seconds: float | None = None,
    ) -> bool:
        grants = self.planner.plan(requests, drafts or {})
        if not grants:
            return False
        step = next(self._context.step_ids)
        features = proposer.feed.plan(grants) if proposer else {}
        items = [self._item(grant, features.get(grant.request.key)) for grant in grants]
        call = ScoreCall(step, self.planner.take_moves(), items, proposer.address if proposer and features else None)
        by_key = {grant.request.key: grant for grant in grants}
        self._scoring[step] = _Scoring(by_key, self._context.clock(), proposer, features, draft_seconds)
        self._context.send(self.address, call)
        if proposer and (preload := proposer.preload(grant.request for grant in grants)):
            self._context.send(proposer.address, preload)
        return True

    def _item(self, grant: Grant, features: tuple[int, int] | None) -> ScoreItem:
        request, masks = grant.request, None
        if request.grammar_state and grant.end_position == len(request.tokens):
            started = self._context.clock()
            masks = request.grammar_state.masks(grant.draft).tobytes()
            self._context.stats.seconds["masks"] += self._context.clock() - started
        return ScoreItem(
            self.copies.update(request),
            grant.first_position,
            grant.end_position,
            *self.copies.update_blocks(request),
            grant.draft,
            masks,
            request.prompt_logprobs_from,
            self.planner.prefixes.use_state(request.lease, grant.end_position),
            features,
        )

    def _learn(self, step: _Scoring, message: Verdicts) -> None:
        stats, timing = self._context.stats, message.timing
        seconds, scorer_seconds = self._context.clock() - step.started, timing.pass_seconds + timing.logits_seconds
        stats.totals["steps"] += 1
        stats.seconds["pass"] += timing.pass_seconds
        stats.seconds["logits"] += timing.logits_seconds
        stats.seconds["messages"] += seconds - scorer_seconds
        grants = step.grants.values()
        if not timing.pass_seconds or any(grant.end_position - grant.first_position > 1 for grant in grants):
            return  # rows of a prompt need no logits, so they cost less than the curve's rows
        num_rows = sum(grant.num_rows for grant in grants)
        self._budget.observe_pass(num_rows, timing.pass_seconds, seconds)
        if step.draft_seconds is not None:
            num_accepted = sum(len(verdict.path) for verdict in message.verdicts)
            self._budget.observe_drafting(len(grants), num_rows, num_accepted, step.draft_seconds)

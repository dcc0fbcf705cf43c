"""The engine's step, for one scorer replica. `ReplicaScheduler._run_step` is the place to start reading."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from outrider.kv_cache.block_pool import BlockPool
from outrider.kv_cache.state_cache import create_prefix_cache
from outrider.pass_costs import PassCosts
from outrider.protocol import messages as m
from outrider.protocol.draft import Draft
from outrider.sched.context import Context
from outrider.sched.deltas import RequestDeltas
from outrider.sched.draft_budget import DraftBudget
from outrider.sched.planning import Planner, ScheduledRequest
from outrider.sched.proposer_client import ProposerClient
from outrider.sched.request import Request

_SUSPECT_CRASHES = 2  # from then on a request is scored alone, so that a further crash is known to be its own

# Yields the id of the message that it has sent, and is resumed with the answer.
type _Coroutine[Result] = Generator[int, Any, Result]


@dataclass
class _Step:
    proposer: ProposerClient | None
    requests: list[Request] = field(default_factory=list)
    drafts: dict[int, Draft] = field(default_factory=dict)
    draft_seconds: float | None = None  # None if no draft was asked for
    batch: dict[int, ScheduledRequest] = field(default_factory=dict)
    hidden_states: dict[int, tuple[int, int]] = field(default_factory=dict)
    sent_at: float = 0.0

    @property
    def is_verifying(self) -> bool:
        return bool(self.batch)

    def unfinished(self) -> list[Request]:
        return [each.request for each in self.batch.values() if not each.request.finish_reason]


class ReplicaScheduler:
    def __init__(
        self, address: str, scorer: m.ScorerReady, context: Context, on_progress: Callable[[Request, m.Progress], None]
    ) -> None:
        spec, capabilities = context.spec, scorer.capabilities
        self.address = address
        self.deltas = RequestDeltas(with_grammar=False)
        pool = BlockPool(scorer.num_blocks, capabilities.block_size, scorer.max_idle_blocks)
        self.planner = Planner(
            pool,
            context.waiting,
            max_num_tokens=spec.max_num_batched_tokens,
            max_running=spec.max_num_seqs,
            prefix_cache=create_prefix_cache(pool, scorer.num_states, scorer.max_idle_states),
            paged=capabilities.paged,
        )
        self._context = context
        self._on_progress = on_progress  # `Scheduler._on_progress`
        self._trees = capabilities.trees and spec.trees
        self._max_draft_size = spec.num_speculative_tokens
        if capabilities.max_draft_size is not None:
            self._max_draft_size = min(self._max_draft_size, capabilities.max_draft_size)
        self._budget = DraftBudget(PassCosts(scorer.pass_seconds, spec.max_num_batched_tokens), spec.adaptive)
        self._in_flight: dict[int, tuple[_Step, _Coroutine[None]]] = {}

    def _run_step(self, step: _Step) -> _Coroutine[None]:
        """It pauses while another actor works, so the scheduler never blocks and several steps can be in flight."""
        self._schedule(step)
        yield from self._draft(step)
        if results := (yield from self._verify(step)):
            self._commit(step, results)

    def _schedule(self, step: _Step) -> None:
        """Chooses the requests and gives them blocks. With several steps in flight, each takes an even share."""
        planner, num_running = self.planner, len(self.planner.running)
        if suspects := [request for request in planner.running if request.num_crashes >= _SUSPECT_CRASHES]:
            step.requests = [] if self._in_flight else planner.reserve(suspects[:1])
            return
        share = -(-num_running // self._context.spec.steps_in_flight)
        # Before drafting: a request that waits for blocks must stay idle, so that another can preempt it.
        step.requests = planner.reserve(planner.idle()[:share])
        self._context.stats.totals["preemptions"] += num_running - len(planner.running)

    def _draft(self, step: _Step) -> _Coroutine[None]:
        """Asks the proposer for draft tokens, if there is one and they are likely to pay."""
        if not (proposer := step.proposer):
            return
        decoding = [request for request in step.requests if request.max_draft_depth]
        num_base_tokens = sum(request.num_uncomputed for request in step.requests)
        num_spare_tokens = min(self.planner.max_num_tokens - num_base_tokens, self._max_draft_size * len(decoding))
        if not (prices := self._budget.prices(num_base_tokens, num_spare_tokens)):
            return
        for request in step.requests:
            request.in_flight = True
        batch = m.DraftBatch(
            step=next(self._context.step_ids),
            items=list(map(proposer.draft_request, decoding)),
            max_size=self._max_draft_size,
            trees=self._trees,
            prices=prices,
            ahead=self._context.spec.steps_in_flight > 1 and len(self.planner.running) == 1,
        )
        answer: m.Drafts | None = yield self._send(step, proposer.address, batch)  # None if it is late
        step.draft_seconds = self._context.clock() - step.sent_at
        self._context.stats.seconds["drafting"] += step.draft_seconds
        for request in step.requests:
            request.in_flight = False
        step.requests = [request for request in step.requests if not request.finish_reason]
        if answer:
            step.drafts = answer.drafts
            proposer.hidden_states.on_drafts(answer)
            self._context.stats.ahead_hits.update(answer.ahead_hits)

    def _verify(self, step: _Step) -> _Coroutine[m.VerifyResults | None]:
        """One forward pass of the target over new and draft tokens, whose scores go through the sampler."""
        proposer, scheduled = step.proposer, self.planner.plan(step.requests, step.drafts)
        if not scheduled:
            return None
        step.batch = {each.request.key: each for each in scheduled}
        step.hidden_states = proposer.hidden_states.plan(scheduled) if proposer else {}
        batch = m.ScoreBatch(
            step=next(self._context.step_ids),
            items=[self._score_request(each, step.hidden_states.get(each.request.key)) for each in scheduled],
            moves=self.planner.take_moves(),
            proposer=proposer.address if proposer and step.hidden_states else None,
        )
        self._send(step, self.address, batch)
        if proposer and (preload := proposer.preload(each.request for each in scheduled)):
            self._context.send(proposer.address, preload)
        return (yield batch.step)

    def _commit(self, step: _Step, message: m.VerifyResults) -> None:
        """Appends each request's accepted tokens and its bonus token, and rolls back the rest."""
        if len(step.batch) > 1 and all(result.failure for result in message.results):  # one may have spoilt the pass
            for request in step.unfinished():
                request.num_crashes = max(request.num_crashes, _SUSPECT_CRASHES)
            self.replay(step.unfinished())
            return
        self._observe_timing(step, message)
        stats, proposer = self._context.stats, step.proposer
        for result in message.results:
            scheduled = step.batch[result.key]
            request = scheduled.request
            if request.finish_reason:  # cancelled meanwhile
                continue
            request.in_flight = False
            progress = request.commit(result, len(scheduled.draft))
            accepted = result.path[: len(progress.tokens)]
            self.planner.keep_accepted(scheduled, accepted)
            if not result.failure:
                self.planner.publish(request)
                if proposer and request.key in step.hidden_states:
                    proposer.hidden_states.on_commit(request, message.step, step.hidden_states[request.key][1])
            elif not request.finish_reason:
                request.fail(result.failure)
            stats.count_tokens(request, progress, self.planner.prefix_cache.is_enabled)
            if scheduled.draft and proposer:
                stats.count_draft(scheduled.draft, accepted, proposer.drafters)
            if request.finish_reason:
                self.planner.release(request)
            self._on_progress(request, progress)

    # Driving the steps

    def start_steps(self, proposer: ProposerClient | None) -> None:
        """As many as may be in flight. First, those whose drafts are late go on without."""
        for step_id, (step, _) in list(self._in_flight.items()):
            if step.proposer and not step.is_verifying:
                step.proposer.is_late |= self._context.clock() > step.sent_at + self._context.spec.draft_deadline
                if step.proposer.is_late:
                    self.resume(step_id, None)
        while len(self._in_flight) < self._context.spec.steps_in_flight:
            step = _Step(None if proposer and proposer.is_late else proposer)
            if not self._advance(step, self._run_step(step), None):
                return

    def resume(self, step_id: int, answer: m.Drafts | m.VerifyResults | None) -> None:
        """An answer that comes late or twice, or is another replica's, is dropped."""
        if waiting := self._in_flight.pop(step_id, None):
            self._advance(*waiting, answer)

    def abandon_steps(self) -> list[Request]:
        """Gives up on the steps that are being verified, and returns their requests."""
        verifying = [step_id for step_id, (step, _) in self._in_flight.items() if step.is_verifying]
        return [request for step_id in verifying for request in self._in_flight.pop(step_id)[0].unfinished()]

    def replay(self, requests: list[Request]) -> None:
        self._context.stats.totals["replays"] += len(requests)
        for request in requests:
            self.planner.release(request)
            self._context.waiting.push(request)

    def forget(self, requests: list[Request]) -> m.FinishedRequests | None:
        return m.FinishedRequests(updates) if (updates := self.deltas.forget(requests)) else None

    def _advance(self, step: _Step, coroutine: _Coroutine[None], answer: m.Message | None) -> bool:
        """False once the step has ended."""
        try:
            self._in_flight[coroutine.send(answer)] = step, coroutine
        except StopIteration:
            return False
        return True

    def _send(self, step: _Step, to: str, batch: m.DraftBatch | m.ScoreBatch) -> int:
        step.sent_at = self._context.clock()
        self._context.send(to, batch)
        return batch.step

    def _score_request(self, scheduled: ScheduledRequest, hidden_states: tuple[int, int] | None) -> m.ScoreRequest:
        request, masks = scheduled.request, None
        if request.grammar_state and scheduled.end_position == len(request.tokens):
            started = self._context.clock()
            masks = request.grammar_state.masks(scheduled.draft).tobytes()
            self._context.stats.seconds["masks"] += self._context.clock() - started
        num_kept_blocks, new_blocks = self.deltas.update_blocks(request)
        return m.ScoreRequest(
            update=self.deltas.update(request),
            first_position=scheduled.first_position,
            end_position=scheduled.end_position,
            num_kept_blocks=num_kept_blocks,
            new_blocks=new_blocks,
            draft=scheduled.draft,
            masks=masks,
            prompt_logprobs_from=request.prompt_logprobs_from,
            state=self.planner.prefix_cache.plan_state_update(request.block_table, scheduled.end_position),
            hidden_states=hidden_states,
        )

    def _observe_timing(self, step: _Step, message: m.VerifyResults) -> None:
        timing, seconds, batch = message.timing, self._context.clock() - step.sent_at, step.batch.values()
        self._context.stats.count_step(timing, seconds)
        if not timing.pass_seconds or any(each.end_position - each.first_position > 1 for each in batch):
            return  # prefill tokens need no logits, so they cost less than the curve says
        num_tokens = sum(each.num_tokens for each in batch)
        self._budget.observe_pass(num_tokens, timing.pass_seconds, seconds)
        if step.draft_seconds is not None:
            num_accepted = sum(len(result.path) for result in message.results)
            self._budget.observe_drafting(len(batch), num_tokens, num_accepted, step.draft_seconds)

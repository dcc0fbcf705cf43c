"""The scheduler role: it owns every request, and reacts to messages without ever blocking."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from outrider.errors import ConfigError, Failure
from outrider.protocol import messages as m
from outrider.sched.admission import admit_waiting
from outrider.sched.autoscaling import Autoscaler
from outrider.sched.context import Context, SchedulerSpec
from outrider.sched.grammar_jobs import GrammarJobs
from outrider.sched.proposer_client import ProposerClient
from outrider.sched.replica import ReplicaScheduler
from outrider.sched.request import Request
from outrider.text.vocabulary import Vocabulary

_CANCELLED = Failure("service", "the request was cancelled")
_MAX_CRASHES = 4


class Scheduler:
    # From the first scorer that is ready, or from the scheduler before this one. No client comes earlier.
    _serving: m.Serving
    _vocabulary: Vocabulary
    _grammar_jobs: GrammarJobs

    def __init__(self, spec: SchedulerSpec, send: m.Send, clock: Callable[[], float] = time.monotonic) -> None:
        self._context = Context(spec, send, clock, step_ids=itertools.count(spec.first_step))
        self._send = send
        self._keys = itertools.count()
        self._requests: dict[tuple[str, int], Request] = {}
        self._replicas: dict[str, ReplicaScheduler] = {}
        self._proposers: dict[str, ProposerClient] = {}
        self._actors: dict[str, m.ActorInfo] = {}
        self._incarnations: dict[str, int] = {}  # the oldest that is still listened to, by address
        self._awaited = set(spec.workers)
        self._knows_model = False
        self._outbox: dict[str, list[m.Event]] = defaultdict(list)
        self._finished: list[Request] = []
        self._autoscaler = Autoscaler(self._context)
        self._down_since: float | None = None
        self._refusal = ""
        if spec.serving:
            self._awaited.clear()
            self._learn_model(spec.serving)

    def handle(self, envelope: m.Envelope) -> None:
        oldest = self._incarnations.get(envelope.sender, 0)
        if envelope.incarnation < oldest:
            return
        if envelope.incarnation > oldest:  # a new actor's first message can arrive before `Lost`
            self._incarnations[envelope.sender] = envelope.incarnation
            self._on_lost(envelope.sender)
        self._react(envelope.sender, envelope.message)
        if self._knows_model:
            for request in self._grammar_jobs.take_done():
                if request.finish_reason:
                    self._report(request)
                else:
                    self._enqueue(request)
            if self._missing_roles():
                self._wait_for_workers()
            else:
                self._advance()
        self._flush()

    def close(self) -> None:
        if self._knows_model:
            self._grammar_jobs.close()

    def _react(self, sender: str, message: m.Message) -> None:
        match message:
            case m.Drafts() | m.VerifyResults():
                if proposer := self._proposers.get(sender):
                    proposer.is_late = False
                for replica in self._replicas.values():
                    replica.resume(message.step, message)
            case m.Submit(specs):
                for spec in specs:
                    self._submit(sender, spec)
            case m.Cancel(ids):
                self._cancel(sender, ids)
            case m.StatusQuery(id_):
                self._outbox[sender].append(m.StatusReply(id_, self._status()))
            case m.Started(actor):
                self._on_started(sender, actor)
            case m.ScorerReady():
                self._on_scorer(sender, message)
            case m.ProposerReady():
                self._proposers[sender] = ProposerClient(sender, message)
                self._on_ready(sender)
            case m.Lost(address, incarnation, failure) if incarnation >= self._incarnations.get(address, 0):
                if failure.kind == "config":
                    self._refusal = f" (the last replacement was refused: {failure.message})"
                self._incarnations[address] = incarnation + 1
                self._on_lost(address)

    def _advance(self) -> None:
        self._down_since, self._refusal = None, ""
        planners = [replica.planner for replica in self._replicas.values() if replica is not self._autoscaler.draining]
        admit_waiting(self._context.waiting, planners)
        if drained := self._autoscaler.review(list(self._replicas.values())):
            self._on_lost(drained.address)
        proposers = list(self._proposers.values())
        for index, replica in enumerate(self._replicas.values()):
            replica.start_steps(proposers[index % len(proposers)] if proposers else None)

    def _wait_for_workers(self) -> None:
        """Past the deadline every request fails, and so does each new one until the workers are back."""
        now, timeout = self._context.clock(), self._context.spec.recovery_timeout
        self._down_since = now if self._down_since is None else self._down_since
        if now > self._down_since + timeout:
            missing = " or ".join(self._missing_roles())
            failure = Failure("service", f"there has been no {missing} for {timeout:g} s{self._refusal}")
            self._fail(list(self._requests.values()), failure)

    def _flush(self) -> None:
        """After the next step has been sent, since that is what every running request waits for."""
        for client, events in self._outbox.items():
            self._send(m.FRONT, m.ToClient(client, events))
        self._outbox.clear()
        if not self._finished:
            return
        workers: list[ReplicaScheduler | ProposerClient] = [*self._replicas.values(), *self._proposers.values()]
        for worker in workers:
            if forget := worker.forget(self._finished):
                self._send(worker.address, forget)
        self._finished.clear()

    # Requests

    def _submit(self, client: str, spec: m.RequestSpec) -> None:
        if (client, spec.id) in self._requests:
            return
        request = Request(next(self._keys), client, spec, self._vocabulary, self._serving.model_info.eos_token_ids)
        self._requests[client, spec.id] = request
        self._context.stats.totals["replays"] += bool(spec.reply)
        if len(self._requests) > self._context.spec.max_queued:
            request.fail(Failure("overloaded", f"the queue is full, at {self._context.spec.max_queued} requests"))
            self._report(request)
        elif spec.grammar:
            self._grammar_jobs.compile(request)
        else:
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        request.resume()
        if not request.finish_reason:
            self._context.waiting.push(request)
        elif request.finish_reason == "stop" and request.grammar:  # only its check was outstanding
            self._grammar_jobs.check(request)
        else:
            self._report(request)

    def _cancel(self, client: str, ids: list[int] | None) -> None:
        if ids is None:
            ids = [id_ for owner, id_ in self._requests if owner == client]
        self._withdraw(list(filter(None, (self._requests.pop((client, id_), None) for id_ in ids))), _CANCELLED)

    def _fail(self, requests: list[Request], failure: Failure) -> None:
        self._withdraw(requests, failure)
        for request in requests:
            self._report(request)

    def _withdraw(self, requests: list[Request], failure: Failure) -> None:
        for request in requests:
            request.fail(failure)
            self._grammar_jobs.abandon(request)
            self._context.waiting.discard(request)
            self._finished.append(request)
            for replica in self._replicas.values():
                if request in replica.planner.running:
                    replica.planner.release(request)

    def _on_progress(self, request: Request, progress: m.Progress) -> None:
        if request.finish_reason:
            self._finished.append(request)
            if request.finish_reason != "stop" or not request.grammar:
                self._report(request, progress)
                return
            self._grammar_jobs.check(request)
        if progress.tokens:
            self._outbox[request.client].append(progress)

    def _report(self, request: Request, progress: m.Progress | None = None) -> None:
        """Sends a finished request's last event."""
        progress = progress or m.Progress(request.spec.id)
        del self._requests[request.client, request.spec.id]
        self._outbox[request.client].append(
            msgspec.structs.replace(
                progress,
                text=progress.text + request.text.take(),
                finish_reason=request.finish_reason,
                stop_reason=request.stop_reason,
                failure=request.failure,
            )
        )

    # Workers

    def _on_started(self, address: str, actor: m.ActorInfo) -> None:
        self._actors[address] = actor
        if address.startswith("proposer") and self._knows_model:
            self._send(address, m.ProposerSetup(self._serving.model_info, self._context.spec.first_step))
        if address == m.SAMPLER:
            self._replay_steps()  # a draft that came while there was no sampler has started one
            self._on_ready(address)

    def _on_scorer(self, address: str, scorer: m.ScorerReady) -> None:
        if not self._knows_model:
            if not scorer.has_planned_files:  # the service's fingerprint is of those
                raise ConfigError(f"the {address} finds other files in the model's folder than the launcher did")
            self._learn_model(m.Serving(scorer.model_info, scorer.weights_id, scorer.capabilities.numeric_class))
        if reason := _mismatch(scorer, self._serving):
            failure = Failure("config", f"the {address} {reason}")
            self._send(m.FRONT, m.Lost(address, self._incarnations.get(address, 0), failure))
            return
        self._replicas[address] = ReplicaScheduler(address, scorer, self._context, self._on_progress)
        self._on_ready(address)

    def _learn_model(self, serving: m.Serving) -> None:
        self._serving, self._knows_model, model_info = serving, True, serving.model_info
        for started in list(self._actors):
            self._on_started(started, self._actors[started])
        self._vocabulary = Vocabulary.from_model_info(model_info)
        self._grammar_jobs = GrammarJobs(
            self._vocabulary, model_info.eos_token_ids, wake=lambda: self._send(m.SCHEDULER, m.Tick())
        )

    def _on_ready(self, address: str) -> None:
        if self._awaited == {address}:
            self._send(m.FRONT, self._serving)
        self._awaited.discard(address)

    def _on_lost(self, address: str) -> None:
        self._actors.pop(address, None)
        if proposer := self._proposers.pop(address, None):
            proposer.is_late = True
        if replica := self._replicas.pop(address, None):
            self._autoscaler.draining = None
            scored = replica.abandon_steps()
            replica.replay(list(replica.planner.running))
            for request in scored:
                request.num_crashes += 1
            culprits = [request for request in scored if request.num_crashes >= _MAX_CRASHES]
            self._fail(culprits, Failure("service", f"{_MAX_CRASHES} scorers in a row were lost on this request"))
        if address == m.SAMPLER:
            self._replay_steps()

    def _replay_steps(self) -> None:
        for replica in self._replicas.values():
            replica.replay(replica.abandon_steps())

    def _missing_roles(self) -> list[str]:
        """Those without which no token can be made."""
        lacks_sampler = m.SAMPLER not in self._actors and m.SAMPLER in self._context.spec.workers
        return ["scorer"] * (not self._replicas) + [m.SAMPLER] * lacks_sampler

    def _status(self) -> dict[str, Any]:
        pools = [replica.planner.pool for replica in self._replicas.values()]
        return {
            "actors": [
                {"role": address.partition("/")[0], "address": address, **msgspec.structs.asdict(actor)}
                for address, actor in sorted(self._actors.items())
            ],
            "missing": self._missing_roles(),
            "numeric_class": self._serving.numeric_class,
            "requests": {
                "running": sum(len(replica.planner.running) for replica in self._replicas.values()),
                "waiting": len(self._context.waiting) + len(self._grammar_jobs),
            },
            "cache": {
                "blocks": sum(pool.num_blocks for pool in pools),
                "used_blocks": sum(pool.num_used for pool in pools),
            },
            **self._context.stats.report(),
        }


def _mismatch(scorer: m.ScorerReady, serving: m.Serving) -> str | None:
    """Why this scorer would give other replies than the service has given."""
    if scorer.weights_id != serving.weights_id:
        return "loaded other weights than the service started with"
    if scorer.capabilities.numeric_class != serving.numeric_class:
        return f"computes as {scorer.capabilities.numeric_class}, and the service as {serving.numeric_class}"
    return None

"""The proposer role: it drafts. Whatever goes wrong here costs speed and nothing else."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait

from outrider.drafters.base import DraftRequestState
from outrider.drafters.hidden_states import HiddenStateInbox
from outrider.drafters.methods import create_drafters
from outrider.drafters.spec import DrafterSpec
from outrider.drafters.tree.builder import TreeBuilder
from outrider.executor.loader import load_head_runner, load_runner
from outrider.grammar.loader import GrammarLoader
from outrider.model_info import ModelInfo
from outrider.protocol import messages as m
from outrider.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_HIDDEN_STATES_TIMEOUT = 1.0  # seconds to wait for hidden states, which are lost if their scorer dies


class Proposer:
    def __init__(self, spec: DrafterSpec, send: m.Send) -> None:
        self._send = send
        self._drafters = create_drafters(spec, load_runner, load_head_runner)
        self._builder = TreeBuilder(self._drafters)
        self._draft_head = next((each for each in self._drafters if each.hidden_state_need != "none"), None)
        self._requests: dict[int, DraftRequestState] = {}
        self._need: m.HiddenStateNeed = self._draft_head.hidden_state_need if self._draft_head else "none"
        self._hidden_states = HiddenStateInbox(self._need)
        self._batches: deque[tuple[m.DraftBatch, float]] = deque()  # each with the time when it stops waiting
        self._background = ThreadPoolExecutor(1, "outrider-grammar-load")
        self._timer: threading.Timer | None = None
        self._last_step = 0
        self._is_paired = self._is_drafting_ahead = False

    def handle(self, envelope: m.Envelope) -> None:
        match envelope.message:
            case m.ProposerSetup(model_info, first_step):
                if not self._is_paired:
                    self._pair_with(model_info)
                self._hidden_states = HiddenStateInbox(self._need, first_step)
                self._send(m.SCHEDULER, m.ProposerReady([drafter.name for drafter in self._drafters], self._need))
            case m.Reset():
                self._batches.clear()
                while self._requests:
                    self._builder.forget(self._requests.popitem()[1])
            case m.Preload(updates):
                for update in updates:
                    self._update(update)
            case m.HiddenStates() as hidden_states:
                self._hidden_states.receive(hidden_states)
            case m.DraftBatch() as batch if batch.step > self._last_step:
                self._last_step = batch.step
                for item in batch.items:
                    self._update(item.update)
                if batch.prices.is_free:  # a fixed draft length holds for every step, whatever it costs
                    wait([grammar for item in batch.items if (grammar := self._requests[item.update.key].grammar)])
                self._batches.append((batch, time.monotonic() + _HIDDEN_STATES_TIMEOUT))
            case m.Tick():  # one forward pass for each, so that a batch never waits for more than one
                self._is_drafting_ahead = self._draft_ahead()
                if self._is_drafting_ahead:
                    self._send(envelope.to, m.Tick())
            case m.FinishedRequests(updates):
                for update in updates:
                    self._hidden_states.forget(update.key)
                    if request := self._requests.pop(update.key, None):
                        request.apply(update)
                        self._builder.forget(request)
        self._answer_batches(envelope.to)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._background.shutdown(cancel_futures=True)
        for drafter in self._drafters:
            drafter.close()

    def _pair_with(self, model_info: ModelInfo) -> None:
        vocabulary = Vocabulary.from_model_info(model_info)
        for drafter in self._drafters:
            drafter.pair_with(vocabulary)
        self._grammars = GrammarLoader(vocabulary, model_info.eos_token_ids)
        if any(drafter.costs for drafter in self._drafters):  # torch is loaded, so xgrammar adds little
            self._background.submit(lambda: self._grammars.compiler)
        self._is_paired = True

    def _answer_batches(self, own_address: str) -> None:
        if self._timer:
            self._timer.cancel()
        while self._batches:
            batch, deadline = self._batches[0]
            awaits = any(self._hidden_states.awaits(item.update.key, item.hidden_states_sent) for item in batch.items)
            if awaits and (seconds := deadline - time.monotonic()) > 0:
                self._timer = threading.Timer(seconds, self._send, (own_address, m.Tick()))
                self._timer.start()
                return
            self._batches.popleft()
            self._draft(batch)
            if batch.ahead and not self._is_drafting_ahead:
                self._is_drafting_ahead = True
                self._send(own_address, m.Tick())

    def _draft(self, batch: m.DraftBatch) -> None:
        items = {request: item for item in batch.items if (request := self._requests.get(item.update.key))}
        all_sent = {request: item.hidden_states_sent for request, item in items.items() if item.hidden_states_sent}
        for request, sent in all_sent.items():
            request.hidden_states = self._hidden_states[request.key]
            request.hidden_states.drop_from(sent.end)
        try:
            max_depths = {request: item.max_depth for request, item in items.items() if request.catch_up()}
            drafts = self._builder.build(batch, max_depths)
            read = {request.key: self._drop_read(request, sent) for request, sent in all_sent.items()}
        except Exception:
            logger.exception("drafting failed, so this step has no drafts")
            drafts, read = {}, {}
        self._send(m.SCHEDULER, m.Drafts(batch.step, drafts, self._builder.ahead_hits, hidden_states_read=read))

    def _draft_ahead(self) -> bool:
        try:
            return self._builder.draft_ahead()
        except Exception:
            logger.exception("drafting ahead failed")
            return False

    def _drop_read(self, request: DraftRequestState, sent: m.HiddenStatesSent) -> m.HiddenStatesRead:
        """Drops the hidden states that the draft head has read, and finds any that it lacks."""
        assert self._draft_head
        received, first = request.hidden_states, self._draft_head.first_uncomputed(request)
        received.drop_before(first)
        first_lacking = received.end if received.start == first else first
        return m.HiddenStatesRead(first, resend_from=None if first_lacking == sent.end else first_lacking)

    def _update(self, update: m.RequestUpdate) -> None:
        if new_request := update.new_request:
            grammar = self._background.submit(self._grammars.load, new_request.grammar) if new_request.grammar else None
            self._requests[update.key] = DraftRequestState(update.key, new_request, grammar)
        self._requests[update.key].apply(update)

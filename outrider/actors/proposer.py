"""The proposer role: it drafts. Whatever goes wrong here costs speed and nothing else."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait

from outrider.actors.loading import load_head_runner, load_runner
from outrider.drafters.base import DraftStream
from outrider.drafters.features import FeatureInbox
from outrider.drafters.growth import Grower
from outrider.drafters.methods import DrafterSpec, create_drafters
from outrider.sched import messages as m
from outrider.sched.grammar.loader import GrammarLoader
from outrider.sched.model_card import ModelCard
from outrider.sched.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_PATIENCE = 1.0  # seconds to wait for features, which are lost if their scorer dies


class Proposer:
    def __init__(self, spec: DrafterSpec, send: m.Send) -> None:
        self._send = send
        self._drafters = create_drafters(spec, load_runner, load_head_runner)
        self._grower = Grower(self._drafters)
        self._feature_reader = next((each for each in self._drafters if each.feature_need != "none"), None)
        self._streams: dict[int, DraftStream] = {}
        self._need: m.FeatureNeed = self._feature_reader.feature_need if self._feature_reader else "none"
        self._features = FeatureInbox(self._need)
        self._calls: deque[tuple[m.DraftCall, float]] = deque()  # each with the time when it stops waiting
        self._background = ThreadPoolExecutor(1, "outrider-grammar-load")
        self._alarm: threading.Timer | None = None
        self._last_step = 0
        self._is_paired = self._is_ahead = False

    def handle(self, envelope: m.Envelope) -> None:
        match envelope.message:
            case m.ProposerSetup(card, first_step):
                if not self._is_paired:
                    self._pair_with(card)
                self._features = FeatureInbox(self._need, first_step)
                self._send(m.SCHEDULER, m.ProposerReady([drafter.name for drafter in self._drafters], self._need))
            case m.Reset():
                self._calls.clear()
                while self._streams:
                    self._grower.forget(self._streams.popitem()[1])
            case m.Preload(updates):
                for update in updates:
                    self._update(update)
            case m.Features() as features:
                self._features.receive(features)
            case m.DraftCall() as call if call.step > self._last_step:
                self._last_step = call.step
                for item in call.items:
                    self._update(item.update)
                if call.prices.is_free:  # a fixed draft length holds for every step, whatever it costs
                    wait([grammar for item in call.items if (grammar := self._streams[item.update.key].grammar)])
                self._calls.append((call, time.monotonic() + _PATIENCE))
            case m.Tick():  # one pass for each, so that a call never waits for more than one
                self._is_ahead = self._draft_ahead()
                if self._is_ahead:
                    self._send(envelope.to, m.Tick())
            case m.Forget(updates):
                for update in updates:
                    self._features.forget(update.key)
                    if stream := self._streams.pop(update.key, None):
                        stream.apply(update)
                        self._grower.forget(stream)
        self._answer_calls(envelope.to)

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._background.shutdown(cancel_futures=True)
        for drafter in self._drafters:
            drafter.close()

    def _pair_with(self, card: ModelCard) -> None:
        vocabulary = Vocabulary.from_card(card)
        for drafter in self._drafters:
            drafter.pair_with(vocabulary)
        self._grammars = GrammarLoader(vocabulary, card.eos_token_ids)
        if any(drafter.costs for drafter in self._drafters):  # torch is loaded, so xgrammar adds little
            self._background.submit(lambda: self._grammars.compiler)
        self._is_paired = True

    def _answer_calls(self, own_address: str) -> None:
        if self._alarm:
            self._alarm.cancel()
        while self._calls:
            call, deadline = self._calls[0]
            awaits = any(self._features.awaits(item.update.key, item.fed) for item in call.items)
            if awaits and (seconds := deadline - time.monotonic()) > 0:
                self._alarm = threading.Timer(seconds, self._send, (own_address, m.Tick()))
                self._alarm.start()
                return
            self._calls.popleft()
            self._draft(call)
            if call.ahead and not self._is_ahead:
                self._is_ahead = True
                self._send(own_address, m.Tick())

    def _draft(self, call: m.DraftCall) -> None:
        items = {stream: item for item in call.items if (stream := self._streams.get(item.update.key))}
        fed = {stream: item.fed for stream, item in items.items() if item.fed}
        for stream, sent in fed.items():
            stream.features = self._features[stream.key]
            stream.features.drop_from(sent.end)
        try:
            drafts = self._grower.grow(call, {each: item.max_depth for each, item in items.items() if each.catch_up()})
            reading = {stream.key: self._reading(stream, sent) for stream, sent in fed.items()}
        except Exception:
            logger.exception("drafting failed, so this step goes without")
            drafts, reading = {}, {}
        self._send(m.SCHEDULER, m.Drafts(call.step, drafts, self._grower.ahead_hits, reading))

    def _draft_ahead(self) -> bool:
        try:
            return self._grower.draft_ahead()
        except Exception:
            logger.exception("drafting ahead failed")
            return False

    def _reading(self, stream: DraftStream, fed: m.Fed) -> tuple[int, int | None]:
        """Drops the features that were read. See `Drafts.reading`."""
        assert self._feature_reader
        rows, first = stream.features, self._feature_reader.first_unread(stream)
        rows.drop_before(first)
        first_lacking = rows.end if rows.start == first else first
        return first, None if first_lacking == fed.end else first_lacking

    def _update(self, update: m.Update) -> None:
        if join := update.join:
            grammar = self._background.submit(self._grammars.load, join.grammar) if join.grammar else None
            self._streams[update.key] = DraftStream(update.key, join, grammar)
        self._streams[update.key].apply(update)

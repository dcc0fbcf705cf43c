"""The proposer role: it drafts. Whatever goes wrong here costs speed and nothing else."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer

from outrider.actors.loading import load_runner
from outrider.drafters.base import DraftStream
from outrider.drafters.growth import Grower
from outrider.drafters.methods import DrafterSpec, create_drafters
from outrider.sched import messages as m
from outrider.sched.grammar.loader import GrammarLoader
from outrider.sched.model_card import ModelCard
from outrider.sched.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class Proposer:
    def __init__(self, spec: DrafterSpec, send: m.Send) -> None:
        self._send = send
        self._drafters = create_drafters(spec, functools.partial(load_runner, fit_context=True))
        self._grower = Grower(self._drafters)
        self._streams: dict[int, DraftStream] = {}
        self._background = ThreadPoolExecutor(1, "outrider-grammar-load")
        self._last_step = 0
        self._is_paired = self._is_ahead = False

    def handle(self, envelope: m.Envelope) -> None:
        match envelope.message:
            case m.ProposerSetup(card):
                if not self._is_paired:
                    self._pair_with(card)
                self._send(m.SCHEDULER, m.ProposerReady([drafter.name for drafter in self._drafters]))
            case m.Reset():
                while self._streams:
                    self._grower.forget(self._streams.popitem()[1])
            case m.DraftCall() as call if call.step > self._last_step:
                self._last_step = call.step
                self._draft(call)
                if call.ahead and not self._is_ahead:
                    self._is_ahead = True
                    self._send(envelope.to, m.Tick())
            case m.Tick():  # one pass for each, so that a call never waits for more than one
                self._is_ahead = self._grower.draft_ahead()
                if self._is_ahead:
                    self._send(envelope.to, m.Tick())
            case m.Forget(updates):
                for update in updates:
                    if stream := self._streams.pop(update.key, None):
                        stream.apply(update)
                        self._grower.forget(stream)

    def close(self) -> None:
        self._background.shutdown(cancel_futures=True)
        for drafter in self._drafters:
            drafter.close()

    def _pair_with(self, card: ModelCard) -> None:
        vocabulary = Vocabulary.from_tokenizer(Tokenizer.from_str(card.tokenizer_json), card.vocab_size)
        for drafter in self._drafters:
            drafter.pair_with(vocabulary)
        self._grammars = GrammarLoader(vocabulary, card.eos_token_ids)
        self._is_paired = True

    def _draft(self, call: m.DraftCall) -> None:
        depths = {self._update(item.update): item.max_depth for item in call.items}
        try:
            drafts = self._grower.grow(call, {stream: depth for stream, depth in depths.items() if stream.catch_up()})
        except Exception:
            logger.exception("drafting failed, so this step goes without")
            drafts = {}
        self._send(m.SCHEDULER, m.Drafts(call.step, drafts, self._grower.ahead_hits))

    def _update(self, update: m.Update) -> DraftStream:
        if join := update.join:
            grammar = self._background.submit(self._grammars.load, join.grammar) if join.grammar else None
            self._streams[update.key] = DraftStream(update.key, join, grammar)
        self._streams[update.key].apply(update)
        return self._streams[update.key]

"""The scorer role: it runs the target model. Logits never leave it."""

import itertools
import logging
import time

import msgspec
import numpy as np
import torch

from outrider.actors.loading import load_runner
from outrider.actors.specs import ScorerSpec
from outrider.drafters.learned.loading import find_taps
from outrider.errors import ConfigError, Failure, ServiceError, ShardLostError
from outrider.models.batch import Span
from outrider.models.noise import leaders
from outrider.models.reduction import Answers, Question, answer
from outrider.models.scoring import ask_prompt, ask_rows, score_rows
from outrider.models.stream import Stream
from outrider.sched import messages as m

logger = logging.getLogger(__name__)

_PROBE_KEY = -1


class Scorer:
    def __init__(self, spec: ScorerSpec, send: m.Send) -> None:
        self._send = send
        self._logprobs_mode = spec.logprobs_mode
        taps = find_taps(spec.drafter) if spec.drafter else ()
        checkpoint = spec.model.checkpoint
        versions = checkpoint.file_versions()
        checkpoint.check_unchanged()
        self._runner = runner = load_runner(msgspec.structs.replace(spec.model, taps=taps))
        weights_id = checkpoint.weights_id()  # after loading, while the files are in the page cache
        if checkpoint.file_versions() != versions:
            runner.close()
            raise ConfigError(f"the weights in {checkpoint.source} changed while they were loading")
        self._streams: dict[int, Stream] = {}
        self._blocks: dict[int, list[int]] = {}
        self._last_step = 0
        leaders(np.zeros(1, np.float32), 1)  # compiles now, and not during the first request
        pass_seconds = runner.measure_passes() if spec.measures_passes else {1: 1.0}
        self._ready = m.ScorerReady(
            card=runner.card,
            weights_id=weights_id,
            capabilities=runner.capabilities,
            num_blocks=runner.num_blocks,
            pass_seconds=pass_seconds,
            max_idle_blocks=runner.max_idle_blocks,
            num_states=runner.num_states,
            max_idle_states=runner.max_idle_states,
        )
        send(m.SCHEDULER, self._ready)

    def handle(self, envelope: m.Envelope) -> None:
        match envelope.message:
            case m.ScoreCall() as call if call.step > self._last_step:
                self._last_step = call.step
                spans = [self._span(item) for item in call.items]
                scores = self._score(call, spans)
                for item, scored in zip(call.items, scores.items, strict=True):
                    if scored.failure:
                        self._check_health(item)
                        break
                self._send(m.SAMPLER, scores)
                if call.proposer:
                    self._send(call.proposer, self._features(call, spans, scores))
            case m.Forget(updates):
                for update in updates:
                    self._streams.pop(update.key, None)
                    self._blocks.pop(update.key, None)
            case m.Reset():
                self._streams.clear()
                self._blocks.clear()
                self._send(m.SCHEDULER, self._ready)

    def close(self) -> None:
        self._runner.close()

    def _score(self, call: m.ScoreCall, spans: list[Span]) -> m.Scores:
        started = time.perf_counter()
        self._runner.move(call.moves)  # these concern other requests too, so a failure here is fatal
        try:
            logits = self._runner.forward(spans)
            answers = answer(logits, self._questions(call.items, spans))  # a device makes its pass meanwhile
        except ShardLostError:
            raise
        except Exception as error:
            logger.exception("a model pass failed")
            failed = [m.ItemScores(item.update.key, failure=Failure.of(error)) for item in call.items]
            return m.Scores(call.step, failed, m.Timing())
        passed = time.perf_counter()
        items, first = [], 0
        for item, span in zip(call.items, spans, strict=True):
            items.append(self._score_item(item, answers, range(first, first + len(span.wanted))))
            first += len(span.wanted)
        return m.Scores(call.step, items, m.Timing(passed - started, time.perf_counter() - passed))

    def _check_health(self, failed: m.ScoreItem) -> None:
        """Raises if a harmless token fails too, so that the scorer is replaced and its requests go elsewhere.

        The token takes the place in the cache that the failed request was writing to and now gives up.
        """
        block = self._blocks[failed.update.key][failed.first_position // self._ready.capabilities.block_size]
        probe = m.ScoreItem(
            m.Update(_PROBE_KEY, [0], m.Join(m.Sampling(), num_prompt_tokens=1)),
            first_position=0,
            end_position=1,
            num_kept_blocks=0,
            new_blocks=[block],
            state=failed.state and m.StateUse(source=None, position=0, slot=failed.state.slot, settled=1),
        )
        [scored] = self._score(m.ScoreCall(0, [], [probe]), [self._span(probe)]).items
        if scored.failure:
            raise ServiceError(f"every forward pass fails: {scored.failure.message}")

    def _features(self, call: m.ScoreCall, spans: list[Span], scores: m.Scores) -> m.Features:
        """The scored rows of a draft are those of the one path that can be accepted, so none waits for a verdict."""
        items, addresses = [], []
        for item, span, scored in zip(call.items, spans, scores.items, strict=True):
            if item.features and not scored.failure:
                (first, limit), end = item.features, item.end_position
                slots = [*range(first, min(end, limit)), *(end + row - 1 for row in scored.rows if row)]
                items.append(m.ItemFeatures(scored.key, first, b""))
                addresses.append(span.addresses(slots[: limit - first], self._ready.capabilities.block_size))
        if not items:
            return m.Features(call.step, 0, [])
        try:
            rows = self._runner.read_features(list(itertools.chain.from_iterable(addresses)))
        except Exception:
            logger.exception("features could not be read, so the next step goes without drafts")
            return m.Features(call.step, 0, items)
        for features, part in zip(items, rows.view(torch.uint8).split(list(map(len, addresses))), strict=True):
            features.rows = part.numpy().tobytes()
        return m.Features(call.step, rows[0].nbytes, items)

    def _span(self, item: m.ScoreItem) -> Span:
        key, first, end = item.update.key, item.first_position, item.end_position
        if item.update.join:
            self._streams[key], self._blocks[key] = Stream(key, item.update.join), []
        stream, blocks = self._streams[key], self._blocks[key]
        stream.apply(item.update)
        blocks[item.num_kept_blocks :] = item.new_blocks
        wanted = [position - 1 - first for position in _prompt_positions(item, stream)]
        if end == len(stream.tokens):
            wanted += range(end - 1 - first, end - first + len(item.draft))
        tree = [end + parent for parent in item.draft.parents]
        return Span(stream.tokens[first:end] + item.draft.tokens, first, blocks, wanted, tree, item.state)

    def _questions(self, items: list[m.ScoreItem], spans: list[Span]) -> list[Question]:
        """One for each row of logits."""
        questions: list[Question] = []
        for item, span in zip(items, spans, strict=True):
            stream = self._streams[item.update.key]
            positions = _prompt_positions(item, stream)
            questions += ask_prompt(stream, positions, len(questions), self._logprobs_mode)
            if len(span.wanted) > len(positions):
                questions += ask_rows(stream, item.draft, item.masks, len(questions), self._logprobs_mode)
        return questions

    def _score_item(self, item: m.ScoreItem, answers: Answers, places: range) -> m.ItemScores:
        stream = self._streams[item.update.key]
        num_prompt_rows = len(_prompt_positions(item, stream))
        prompt_logprobs = [each.candidates + each.likeliest for each in map(answers, places[:num_prompt_rows])]
        places = places[num_prompt_rows:]
        try:
            rows = score_rows(stream, item.draft, answers, places.start) if places else {}
        except ServiceError as error:
            return m.ItemScores(stream.key, failure=Failure.of(error))
        return m.ItemScores(stream.key, item.draft, rows, prompt_logprobs)


def _prompt_positions(item: m.ScoreItem, stream: Stream) -> range:
    """The prompt tokens that this item's rows predict and that still need their logprobs."""
    if item.prompt_logprobs_from is None:
        return range(0)
    return range(item.prompt_logprobs_from, min(item.end_position + 1, stream.num_prompt_tokens))

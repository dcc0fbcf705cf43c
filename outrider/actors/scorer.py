"""The scorer role: it runs the target model. Logits never leave it."""

import itertools
import logging
import time

import numpy as np
import torch

from outrider.actors.specs import ScorerSpec
from outrider.errors import ConfigError, Failure, RankLostError, ServiceError
from outrider.executor.loader import load_target_runner
from outrider.models.batch import SequenceInput
from outrider.protocol import messages as m
from outrider.sampling.noise import gumbel_top_k
from outrider.sampling.request_state import CachedRequestState
from outrider.sampling.sample import SamplerOutputs, SamplingMetadata, sample
from outrider.sampling.scoring import prompt_metadata, score_positions, verify_metadata

logger = logging.getLogger(__name__)

_PROBE_KEY = -1


class Scorer:
    def __init__(self, spec: ScorerSpec, send: m.Send) -> None:
        self._send = send
        self._logprobs_mode = spec.logprobs_mode
        checkpoint = spec.model.checkpoint
        versions = checkpoint.file_versions()
        self._runner = runner = load_target_runner(spec.model, spec.drafter)
        weights_id = checkpoint.weights_id()  # after loading, while the files are in the page cache
        if checkpoint.file_versions() != versions:
            runner.close()
            raise ConfigError(f"the weights in {checkpoint.source} changed while they were loading")
        self._requests: dict[int, CachedRequestState] = {}
        self._blocks: dict[int, list[int]] = {}
        self._last_step = 0
        gumbel_top_k(np.zeros(1, np.float32), 1)  # compiles now, and not during the first request
        pass_seconds = runner.measure_passes() if spec.measures_passes else {1: 1.0}
        self._ready = m.ScorerReady(
            model_info=runner.model_info,
            weights_id=weights_id,
            capabilities=runner.capabilities,
            num_blocks=runner.num_blocks,
            pass_seconds=pass_seconds,
            max_idle_blocks=runner.max_idle_blocks,
            num_states=runner.num_states,
            max_idle_states=runner.max_idle_states,
            has_planned_files=not checkpoint.digest or checkpoint.resolve(checkpoint.source) == checkpoint,
        )
        send(m.SCHEDULER, self._ready)

    def handle(self, envelope: m.Envelope) -> None:
        match envelope.message:
            case m.ScoreBatch() as batch if batch.step > self._last_step:
                self._last_step = batch.step
                seqs = [self._update_sequence(item) for item in batch.items]
                scores = self._score(batch, seqs)
                for item, scored in zip(batch.items, scores.items, strict=True):
                    if scored.failure:
                        self._check_health(item)
                        break
                self._send(m.SAMPLER, scores)
                if batch.proposer:
                    self._send(batch.proposer, self._hidden_states(batch, seqs, scores))
            case m.FinishedRequests(updates):
                for update in updates:
                    self._requests.pop(update.key, None)
                    self._blocks.pop(update.key, None)
            case m.Reset():
                self._requests.clear()
                self._blocks.clear()
                self._send(m.SCHEDULER, self._ready)

    def close(self) -> None:
        self._runner.close()

    def _score(self, batch: m.ScoreBatch, seqs: list[SequenceInput]) -> m.Scores:
        started = time.perf_counter()
        self._runner.move(batch.moves)  # these concern other requests too, so a failure here is fatal
        try:
            logits = self._runner.forward(seqs)
            outputs = sample(logits, self._sampling_metadata(batch.items, seqs))  # overlaps a device's pass
        except RankLostError:
            raise
        except Exception as error:
            logger.exception("a forward pass failed")
            failed = [m.RequestScores(item.update.key, failure=Failure.of(error)) for item in batch.items]
            return m.Scores(batch.step, failed, m.Timing())
        passed = time.perf_counter()
        items, first = [], 0
        for item, seq in zip(batch.items, seqs, strict=True):
            items.append(self._score_item(item, outputs, range(first, first + len(seq.logits_indices))))
            first += len(seq.logits_indices)
        return m.Scores(batch.step, items, m.Timing(passed - started, time.perf_counter() - passed))

    def _check_health(self, failed: m.ScoreRequest) -> None:
        """Raises if a harmless token fails too, so that the scorer is replaced and its requests go elsewhere.

        The token takes the KV cache block that the failed request was writing to and now gives up.
        """
        block = self._blocks[failed.update.key][failed.first_position // self._ready.capabilities.block_size]
        probe = m.ScoreRequest(
            m.RequestUpdate(_PROBE_KEY, [0], m.NewRequestData(m.SamplingSpec(), num_prompt_tokens=1)),
            first_position=0,
            end_position=1,
            num_kept_blocks=0,
            new_blocks=[block],
            state=failed.state and m.StateUpdate(source=None, position=0, slot=failed.state.slot, verified=1),
        )
        [scored] = self._score(m.ScoreBatch(step=0, moves=[], items=[probe]), [self._update_sequence(probe)]).items
        if scored.failure:
            raise ServiceError(f"every forward pass fails: {scored.failure.message}")

    def _hidden_states(self, batch: m.ScoreBatch, seqs: list[SequenceInput], scores: m.Scores) -> m.HiddenStates:
        """The scored positions of a draft are the one path that can be accepted, so none waits for the sampler."""
        items, addresses = [], []
        for item, seq, scored in zip(batch.items, seqs, scores.items, strict=True):
            if item.hidden_states and not scored.failure:
                (first, limit), end = item.hidden_states, item.end_position
                slots = [*range(first, min(end, limit)), *(end + index - 1 for index in scored.positions if index)]
                items.append(m.RequestHiddenStates(scored.key, first, b""))
                addresses.append(seq.addresses(slots[: limit - first], self._ready.capabilities.block_size))
        if not items:
            return m.HiddenStates(batch.step, 0, [])
        try:
            states = self._runner.read_hidden_states(list(itertools.chain.from_iterable(addresses)))
        except Exception:
            logger.exception("hidden states could not be read, so the next step goes without drafts")
            return m.HiddenStates(batch.step, 0, items)
        for each, part in zip(items, states.view(torch.uint8).split(list(map(len, addresses))), strict=True):
            each.data = part.numpy().tobytes()
        return m.HiddenStates(batch.step, states[0].nbytes, items)

    def _update_sequence(self, item: m.ScoreRequest) -> SequenceInput:
        key, first, end = item.update.key, item.first_position, item.end_position
        if item.update.new_request:
            self._requests[key], self._blocks[key] = CachedRequestState(key, item.update.new_request), []
        request, blocks = self._requests[key], self._blocks[key]
        request.apply(item.update)
        blocks[item.num_kept_blocks :] = item.new_blocks
        logits_indices = [position - 1 - first for position in _prompt_positions(item, request)]
        if end == len(request.tokens):
            logits_indices += range(end - 1 - first, end - first + len(item.draft))
        tree = [end + parent for parent in item.draft.parents]
        tokens = request.tokens[first:end] + item.draft.tokens
        return SequenceInput(tokens, first, blocks, logits_indices, tree=tree, state=item.state)

    def _sampling_metadata(self, items: list[m.ScoreRequest], seqs: list[SequenceInput]) -> list[SamplingMetadata]:
        """One for each row of logits."""
        metadata: list[SamplingMetadata] = []
        for item, seq in zip(items, seqs, strict=True):
            request = self._requests[item.update.key]
            positions = _prompt_positions(item, request)
            metadata += prompt_metadata(request, positions, len(metadata), self._logprobs_mode)
            if len(seq.logits_indices) > len(positions):
                metadata += verify_metadata(request, item.draft, item.masks, len(metadata), self._logprobs_mode)
        return metadata

    def _score_item(self, item: m.ScoreRequest, outputs: SamplerOutputs, rows: range) -> m.RequestScores:
        request = self._requests[item.update.key]
        num_prompt_logits = len(_prompt_positions(item, request))
        prompt_logprobs = [each.candidates + each.top_logprobs for each in map(outputs, rows[:num_prompt_logits])]
        rows = rows[num_prompt_logits:]
        try:
            positions = score_positions(request, item.draft, outputs, rows.start) if rows else {}
        except ServiceError as error:
            return m.RequestScores(request.key, failure=Failure.of(error))
        return m.RequestScores(request.key, draft=item.draft, positions=positions, prompt_logprobs=prompt_logprobs)


def _prompt_positions(item: m.ScoreRequest, request: CachedRequestState) -> range:
    """The prompt tokens that this item's logits predict and that still need their logprobs."""
    if item.prompt_logprobs_from is None:
        return range(0)
    return range(item.prompt_logprobs_from, min(item.end_position + 1, request.num_prompt_tokens))

"""One request on the client's side: it turns the scheduler's progress into deltas and an output."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from outrider.chat import RenderedChat, ReplyReader
from outrider.errors import Failure, describe_invalid
from outrider.outputs import CompletionOutput, Delta, Logprob, RequestOutput, TokenLogprobs, ToolCall
from outrider.protocol import messages as m


@dataclass(kw_only=True, eq=False, repr=False)
class PreparedRequest:
    """A checked request, ready to run once. `output` fills as it runs."""

    prompt: str | None
    specs: list[m.RequestSpec]
    spec_bytes: int  # of each, on the wire
    chat: RenderedChat | None
    text_of: Callable[[int], str]
    max_draft_size: int
    answer_class: type[BaseModel] | None

    def __post_init__(self) -> None:
        first, samples = self.specs[0], [CompletionOutput(index) for index in range(len(self.specs))]
        self.output = RequestOutput(uuid.uuid4().hex, self.prompt, prompt_token_ids=first.prompt, outputs=samples)
        self.output.metrics.spec_token_acceptance_counts = [0] * (self.max_draft_size + 1)
        self._wants_logprobs = first.sampling.logprobs is not None
        if self._wants_logprobs:
            for sample in samples:
                sample.logprobs, sample.cumulative_logprob = [], 0.0
        self._readers = [ReplyReader(self.chat.syntax) for _ in samples] if self.chat else None
        self._started: float | None = None
        self._first_token_time: float | None = None
        self._num_later_tokens = 0  # those after each sample's first

    def start(self) -> None:
        if self._started is not None:
            raise RuntimeError("a prepared request can run only once")
        self._started = time.perf_counter()

    def on_progress(self, index: int, progress: m.Progress, arrival: float) -> Delta:
        delta = Delta(
            index=index,
            text=progress.text,
            token_ids=progress.tokens,
            logprobs=list(map(self._logprobs, progress.logprobs)) if self._wants_logprobs else None,
            finish_reason=progress.finish_reason,
            stop_reason=progress.stop_reason,
            error=progress.failure,
        )
        if progress.tokens:
            is_first = not self.output.outputs[index].token_ids
            self._measure(progress, arrival, is_first)
            if is_first and index == 0:
                self.output.num_cached_tokens = progress.num_cached_tokens
            if is_first and self.specs[index].sampling.prompt_logprobs is not None:
                delta.prompt_logprobs = [None, *map(self._logprobs, progress.prompt_logprobs)]
                self.output.prompt_logprobs = delta.prompt_logprobs
        if self._readers:
            delta = self._readers[index].read(delta)
        sample = self.output.outputs[index]
        _extend(sample, delta)
        if delta.finish_reason == "stop" and (failure := self._class_failure(sample)):
            sample.finish_reason, sample.error = delta.finish_reason, delta.error = "error", failure
        if delta.finish_reason:
            self.output.finished = all(output.finish_reason for output in self.output.outputs)
        return delta

    def _class_failure(self, sample: CompletionOutput) -> Failure | None:
        """The scheduler has checked the schema, but only this process has the class and its validators."""
        grammar = self.specs[0].grammar
        if not (self.answer_class and grammar) or sample.tool_calls:
            return None
        try:
            self.answer_class.model_validate_json(sample.text if self._readers else grammar.answer_in(sample.text))
        except Exception as error:  # a validator may raise anything
            reason = describe_invalid(error) if isinstance(error, ValidationError) else repr(error)
            return Failure("invalid_reply", f"the reply is not a valid {self.answer_class.__name__}: {reason}")
        return None

    def _logprobs(self, entries: list[m.TokenLogprob]) -> TokenLogprobs:
        return {entry.token: Logprob(entry.logprob, entry.rank, self.text_of(entry.token)) for entry in entries}

    def _measure(self, progress: m.Progress, arrival: float, is_first: bool) -> None:
        metrics = self.output.metrics
        if self._first_token_time is None:
            self._first_token_time = arrival
            metrics.time_to_first_token = arrival - (self._started or arrival)
        self._num_later_tokens += len(progress.tokens) - is_first
        metrics.decode_time = arrival - self._first_token_time
        metrics.tokens_per_second = self._num_later_tokens / metrics.decode_time if metrics.decode_time else 0.0
        metrics.num_draft_tokens += progress.num_drafted
        for position in range(len(progress.tokens)):
            metrics.spec_token_acceptance_counts[position] += 1


def _extend(output: CompletionOutput, delta: Delta) -> None:
    output.text += delta.text
    output.token_ids += delta.token_ids
    if output.logprobs is not None and delta.logprobs:
        output.logprobs += delta.logprobs
        for token, logprobs in zip(delta.token_ids, delta.logprobs, strict=True):
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + logprobs[token].logprob
    if delta.reasoning:
        output.reasoning = (output.reasoning or "") + delta.reasoning
    for piece in delta.tool_calls:
        if piece.index == len(output.tool_calls):
            output.tool_calls.append(ToolCall(piece.id or "", piece.name or "", ""))
        output.tool_calls[piece.index].arguments += piece.arguments
    output.finish_reason, output.stop_reason, output.error = delta.finish_reason, delta.stop_reason, delta.error

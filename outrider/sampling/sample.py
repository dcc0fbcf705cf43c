"""Samples tokens and computes logprobs from rows of logits, on whichever device the logits lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outrider.protocol.messages import TokenLogprob
from outrider.sampling.noise import gumbel_top_k
from outrider.sampling.processors import SamplingContext, log_normalizer

MISSING_LOGIT = -1e4  # of a token that only the target has
_MAX_LISTED = 64  # kernels find the top tokens one at a time, so a longer list is sorted on the host


class SamplingMetadata(NamedTuple):
    row_index: int  # in the logits
    context: SamplingContext | None  # None for a prompt's position, to which no sampling option applies
    num_top_tokens: int = 1
    noisy: bool = True  # whether a sampled request's top tokens are chosen under its Gumbel noise
    scored_tokens: Sequence[int] = ()  # they get probabilities and ranks, and are left out of the top tokens
    num_top_logprobs: int | None = None  # None: no logprobs at all
    mode: str = "raw_logprobs"


class SamplerOutput(NamedTuple):
    top_tokens: list[int]  # best first, and only legal ones; the first is the sample
    top_scores: list[float]
    scored_probs: list[float]
    candidates: list[TokenLogprob]  # the sample, then the scored tokens that are legal
    top_logprobs: list[TokenLogprob]


# By index in the metadata. It raises `ServiceError` if that row's logits are not finite.
SamplerOutputs = Callable[[int], SamplerOutput]


class DeviceLogits(ABC):
    """Float32 [rows, vocabulary] on a device, whose pass may still be running."""

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A copy on the host, for checks."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def sample(self, metadata: Sequence[SamplingMetadata], vocab_size: int | None) -> SamplerOutputs:
        """Waits for the pass, and brings all outputs to the host in one copy."""


Logits = np.ndarray | DeviceLogits


def sample(logits: Logits, metadata: Sequence[SamplingMetadata], vocab_size: int | None = None) -> SamplerOutputs:
    """Rows are first cut or padded to `vocab_size`. On the host, an output that nobody reads costs nothing."""
    if isinstance(logits, DeviceLogits):
        return _sample_on_device(logits, metadata, vocab_size)
    rows = logits[:, :vocab_size]
    if vocab_size and (missing := vocab_size - rows.shape[1]):
        rows = np.pad(rows, ((0, 0), (0, missing)), constant_values=MISSING_LOGIT)
    return lambda number: _sample_row(metadata[number], rows[metadata[number].row_index])


def _sample_on_device(
    logits: DeviceLogits, metadata: Sequence[SamplingMetadata], vocab_size: int | None
) -> SamplerOutputs:
    """The sample always comes from the device, so that asking for logprobs cannot change it."""
    if not any(map(_needs_sorting, metadata)):
        return logits.sample(metadata, vocab_size)
    short = [meta._replace(num_top_logprobs=0) if _needs_sorting(meta) else meta for meta in metadata]
    on_device, on_host = logits.sample(short, vocab_size), sample(np.asarray(logits), metadata, vocab_size)

    def combined(number: int) -> SamplerOutput:
        found = on_device(number)
        return found._replace(top_logprobs=on_host(number).top_logprobs) if _needs_sorting(metadata[number]) else found

    return combined


def _needs_sorting(meta: SamplingMetadata) -> bool:
    return (meta.num_top_logprobs or 0) > _MAX_LISTED


def _sample_row(meta: SamplingMetadata, logits: np.ndarray) -> SamplerOutput:
    context, scored = meta.context, list(meta.scored_tokens)
    if context is None:
        return SamplerOutput([], [], [], *_rank(meta, logits, scored))
    outside = scores = context.scores(logits)
    scored_probs: list[float] = []
    if scored:
        probs = np.exp(scores - scores.max(), dtype=np.float64)
        scored_probs = (probs[scored] / probs.sum()).tolist()
        outside = scores.copy()
        outside[scored] = -np.inf
    top_tokens, top_scores = (context.gumbel_top_k if meta.noisy else gumbel_top_k)(outside, meta.num_top_tokens)
    if meta.num_top_logprobs is None:
        return SamplerOutput(top_tokens, top_scores, scored_probs, [], [])
    choices = top_tokens[:1] + [token for token, prob in zip(scored, scored_probs, strict=True) if prob > 0]
    values = scores if meta.mode.startswith("processed") else logits
    return SamplerOutput(top_tokens, top_scores, scored_probs, *_rank(meta, values, choices))


def _rank(
    meta: SamplingMetadata, values: np.ndarray, tokens: list[int]
) -> tuple[list[TokenLogprob], list[TokenLogprob]]:
    offset = log_normalizer(values) if meta.mode.endswith("logprobs") else 0

    def ranked(token: int, rank: int) -> TokenLogprob:
        return TokenLogprob(token, float(values[token] - offset), rank)

    def rank_of(token: int) -> int:  # ties go to the lowest id
        value = values[token]
        return 1 + int(np.count_nonzero(values[:token] >= value) + np.count_nonzero(values[token:] > value))

    if _needs_sorting(meta):
        order = np.argsort(-values, kind="stable")[: meta.num_top_logprobs]
        top_logprobs = order[values[order] > -np.inf].tolist()
    else:
        top_logprobs = gumbel_top_k(values, meta.num_top_logprobs)[0] if meta.num_top_logprobs else []
    candidates = [ranked(token, rank_of(token)) for token in tokens]
    return candidates, [ranked(token, rank) for rank, token in enumerate(top_logprobs, 1)]

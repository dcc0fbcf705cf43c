"""Logits that stay on the card. The sampling metadata goes up in one table, and the outputs come down in one copy."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from outrider.devices.cuda.kernels import scores, top_tokens
from outrider.devices.cuda.kernels.common import launch
from outrider.devices.cuda.tables import upload
from outrider.protocol.messages import SamplingSpec, TokenLogprob
from outrider.sampling.processors import SamplingContext
from outrider.sampling.sample import DeviceLogits, SamplerOutput, SamplerOutputs, SamplingMetadata

_RECORD = struct.Struct("7i 3f 4i 2I 3i")  # the fields of `kernels.scores`
_MAX_BLOCK, _MAX_CHUNK = 8192, 1024
_NO_SAMPLING = SamplingSpec()


class CudaLogits(DeviceLogits):
    def __init__(self, logits: Tensor) -> None:
        self._logits = logits.contiguous()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._logits.cpu().numpy(), dtype)

    def wait(self) -> None:
        if self._logits.is_cuda:
            torch.cuda.current_stream().synchronize()

    def sample(self, metadata: Sequence[SamplingMetadata], vocab_size: int | None) -> SamplerOutputs:
        logits, count = self._logits, len(metadata)
        sizes = (logits.shape[1], vocab := vocab_size or logits.shape[1])
        block, chunk = (min(most, triton.next_power_of_2(vocab)) for most in (_MAX_BLOCK, _MAX_CHUNK))
        num_chunks, num_warps = triton.cdiv(vocab, chunk), max(1, block // 512)
        length = max([2, *map(_list_length, metadata)])

        table = upload(_tabulate(metadata, vocab), logits.device)
        rows, bests = logits.new_empty((count, vocab)), logits.new_empty(count)
        chunk_tops = logits.new_empty((count, num_chunks, 4, length), dtype=torch.float64)
        results = chunk_tops.new_empty((count, top_tokens.NUM_LISTS.value, length))
        launch(scores.process, (count,), logits, table, rows, bests, *sizes, block, num_warps=num_warps)
        launch(top_tokens.top_of_chunks, (count, num_chunks), logits, table, rows, chunk_tops, length, *sizes, chunk)
        arguments = (logits, table, rows, bests, chunk_tops, results, length, *sizes)
        merging = (num_chunks, triton.next_power_of_2(num_chunks), block)
        launch(top_tokens.merge_chunks, (count,), *arguments, *merging, num_warps=num_warps)
        if not metadata:  # nothing to copy, but a pass is timed up to here
            self.wait()
        return functools.partial(_read, metadata, results.cpu().numpy())


def _list_length(meta: SamplingMetadata) -> int:
    return max(meta.num_top_tokens, meta.num_top_logprobs or 0, 1 + len(meta.scored_tokens))


def _tabulate(metadata: Sequence[SamplingMetadata], vocab_size: int) -> np.ndarray:
    records, lists = bytearray(), bytearray()

    def add(*arrays: np.ndarray) -> int:
        start = (_RECORD.size * len(metadata) + len(lists)) // 4
        for array in arrays:
            lists.extend(array.tobytes())
        return start

    for meta in metadata:
        context, scored = meta.context, meta.scored_tokens
        sampling = context.request.sampling if context else _NO_SAMPLING
        mask, edits, banned = 0, (0, 0), (0, 0)
        if context and context.mask is not None:
            mask = add(context.mask, np.zeros(max(0, triton.cdiv(vocab_size, 32) - len(context.mask)), np.int32))
        if context and (sampling.logit_bias or context.is_penalized):
            tokens, changes = _edits(context)
            edits = add(tokens, changes), len(tokens)
        if context and (ids := [token for token in context.banned_tokens if token < vocab_size]):
            banned = add(np.array(ids, np.int32), np.full(len(ids), -np.inf, np.float32)), len(ids)
        key_high, key_low = divmod(sampling.noise_key, 1 << 32)
        records += _RECORD.pack(
            *(meta.row_index, mask, *edits, *banned, sampling.top_k if 0 < sampling.top_k < vocab_size else 0),
            *(sampling.temperature, math.log(sampling.min_p) if sampling.min_p else -math.inf, sampling.top_p),
            *(add(np.array(scored, np.int32)) if scored else 0, len(scored), meta.num_top_tokens),
            *(meta.noisy and sampling.temperature > 0, key_low, key_high, context.output_position if context else 0),
            -1 if meta.num_top_logprobs is None else meta.num_top_logprobs,
            context is not None and meta.mode.startswith("processed"),
        )
    return np.frombuffer(records + lists, np.int32) if metadata else np.zeros(1, np.int32)


def _edits(context: SamplingContext) -> tuple[np.ndarray, np.ndarray]:
    """Distinct tokens, and for each its bias, its repetition penalty and what it then loses."""
    request, sampling = context.request, context.request.sampling
    biased = np.fromiter(sampling.logit_bias, np.int64)
    generated, counts = request.output_counts(context.path)
    seen = np.concatenate([request.prompt_ids(), generated]) if sampling.repetition_penalty != 1 else generated
    tokens, places = np.unique(np.concatenate([biased, seen]), return_inverse=True)
    changes = np.zeros((3, len(tokens)), np.float32)
    changes[0, places[: len(biased)]] = list(sampling.logit_bias.values())
    changes[1] = 1
    changes[1, places[len(biased) :]] = sampling.repetition_penalty
    losses = np.float32(sampling.frequency_penalty) * counts + np.float32(sampling.presence_penalty)
    changes[2, places[len(places) - len(generated) :]] = losses
    return tokens.astype(np.int32), changes


def _read(metadata: Sequence[SamplingMetadata], results: np.ndarray, number: int) -> SamplerOutput:
    meta, context = metadata[number], metadata[number].context
    tokens, top_scores, top_logprobs, top_values, probs, values, ranks, totals = results[number].tolist()
    if context and not math.isfinite(totals[0]):
        raise context.not_finite()
    top_scores = [score for score in top_scores[: meta.num_top_tokens] if score > -math.inf]
    chosen = list(map(int, tokens[: len(top_scores)]))
    probs = probs[1 : 1 + len(meta.scored_tokens)] if context else []
    if meta.num_top_logprobs is None:
        return SamplerOutput(chosen, top_scores, probs, [], [])
    offset = totals[1] if meta.mode.endswith("logprobs") else 0.0
    ranked_tokens = [(0, token) for token in chosen[:1]]
    ranked_tokens += [(at, token) for at, token in enumerate(meta.scored_tokens, 1) if not context or probs[at - 1] > 0]
    candidates = [TokenLogprob(token, values[at] - offset, int(ranks[at])) for at, token in ranked_tokens]
    best = enumerate(zip(top_logprobs, top_values[: meta.num_top_logprobs], strict=False), 1)
    ranked = [TokenLogprob(int(token), value - offset, rank) for rank, (token, value) in best if value > -math.inf]
    return SamplerOutput(chosen, top_scores, probs, candidates, ranked)

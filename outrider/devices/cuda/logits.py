"""Logits that stay on the card. Questions go up in one table, and their answers come down in one copy."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from outrider.devices.cuda.kernels import picks, scores
from outrider.devices.cuda.kernels.common import launch
from outrider.devices.cuda.tables import upload
from outrider.models.logits import Row
from outrider.models.reduction import Answer, Answers, DeviceLogits, Question
from outrider.sched.messages import Ranked, Sampling

_RECORD = struct.Struct("7i 3f 4i 2I 3i")  # the fields of `kernels.scores`
_MAX_BLOCK, _MAX_CHUNK = 8192, 1024
_NO_SAMPLING = Sampling()


class CudaLogits(DeviceLogits):
    def __init__(self, logits: Tensor) -> None:
        self._logits = logits.contiguous()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._logits.cpu().numpy(), dtype)

    def wait(self) -> None:
        if self._logits.is_cuda:
            torch.cuda.current_stream().synchronize()

    def answer(self, questions: Sequence[Question], vocab_size: int | None) -> Answers:
        logits, count = self._logits, len(questions)
        sizes = (logits.shape[1], vocab := vocab_size or logits.shape[1])
        block, chunk = (min(most, triton.next_power_of_2(vocab)) for most in (_MAX_BLOCK, _MAX_CHUNK))
        num_chunks, num_warps = triton.cdiv(vocab, chunk), max(1, block // 512)
        length = max([2, *(max(each.num_picks, each.num_likeliest or 0, 1 + len(each.named)) for each in questions)])

        table = upload(_tabulate(questions, vocab), logits.device)
        rows, bests = logits.new_empty((count, vocab)), logits.new_empty(count)
        leaders = logits.new_empty((count, num_chunks, 4, length), dtype=torch.float64)
        results = leaders.new_empty((count, picks.NUM_LISTS.value, length))
        launch(scores.process, (count,), logits, table, rows, bests, *sizes, block, num_warps=num_warps)
        launch(picks.lead, (count, num_chunks), logits, table, rows, leaders, length, *sizes, chunk)
        arguments = (logits, table, rows, bests, leaders, results, length, *sizes)
        merging = (num_chunks, triton.next_power_of_2(num_chunks), block)
        launch(picks.conclude, (count,), *arguments, *merging, num_warps=num_warps)
        if not questions:  # nothing to copy, but a pass is timed up to here
            self.wait()
        return functools.partial(_read, questions, results.cpu().numpy())


def _tabulate(questions: Sequence[Question], vocab_size: int) -> np.ndarray:
    records, lists = bytearray(), bytearray()

    def add(*arrays: np.ndarray) -> int:
        start = (_RECORD.size * len(questions) + len(lists)) // 4
        for array in arrays:
            lists.extend(array.tobytes())
        return start

    for question in questions:
        row, named = question.row, question.named
        sampling = row.stream.sampling if row else _NO_SAMPLING
        mask, edits, held = 0, (0, 0), (0, 0)
        if row and row.mask is not None:
            mask = add(row.mask, np.zeros(max(0, triton.cdiv(vocab_size, 32) - len(row.mask)), np.int32))
        if row and (sampling.logit_bias or row.is_penalized):
            tokens, changes = _edits(row)
            edits = add(tokens, changes), len(tokens)
        if row and (held_back := [token for token in row.held_back if token < vocab_size]):
            held = add(np.array(held_back, np.int32), np.full(len(held_back), -np.inf, np.float32)), len(held_back)
        key_high, key_low = divmod(sampling.noise_key, 1 << 32)
        records += _RECORD.pack(
            *(question.place, mask, *edits, *held, sampling.top_k if 0 < sampling.top_k < vocab_size else 0),
            *(sampling.temperature, math.log(sampling.min_p) if sampling.min_p else -math.inf, sampling.top_p),
            *(add(np.array(named, np.int32)) if named else 0, len(named), question.num_picks),
            *(question.noisy and sampling.temperature > 0, key_low, key_high, row.output_position if row else 0),
            -1 if question.num_likeliest is None else question.num_likeliest,
            row is not None and question.mode.startswith("processed"),
        )
    return np.frombuffer(records + lists, np.int32) if questions else np.zeros(1, np.int32)


def _edits(row: Row) -> tuple[np.ndarray, np.ndarray]:
    """Distinct tokens, and for each its bias, its repetition penalty and what it then loses."""
    stream, sampling = row.stream, row.stream.sampling
    biased = np.fromiter(sampling.logit_bias, np.int64)
    said, counts = stream.output_counts(row.path)
    seen = np.concatenate([stream.prompt_ids(), said]) if sampling.repetition_penalty != 1 else said
    tokens, places = np.unique(np.concatenate([biased, seen]), return_inverse=True)
    changes = np.zeros((3, len(tokens)), np.float32)
    changes[0, places[: len(biased)]] = list(sampling.logit_bias.values())
    changes[1] = 1
    changes[1, places[len(biased) :]] = sampling.repetition_penalty
    losses = np.float32(sampling.frequency_penalty) * counts + np.float32(sampling.presence_penalty)
    changes[2, places[len(places) - len(said) :]] = losses
    return tokens.astype(np.int32), changes


def _read(questions: Sequence[Question], results: np.ndarray, number: int) -> Answer:
    question, row = questions[number], questions[number].row
    tokens, pick_scores, likeliest, likeliest_values, probs, values, ranks, totals = results[number].tolist()
    if row and not math.isfinite(totals[0]):
        raise row.not_finite()
    pick_scores = [score for score in pick_scores[: question.num_picks] if score > -math.inf]
    chosen = list(map(int, tokens[: len(pick_scores)]))
    probs = probs[1 : 1 + len(question.named)] if row else []
    if question.num_likeliest is None:
        return Answer(chosen, pick_scores, probs, [], [])
    offset = totals[1] if question.mode.endswith("logprobs") else 0.0
    weighed = [(0, token) for token in chosen[:1]]
    weighed += [(at, token) for at, token in enumerate(question.named, 1) if not row or probs[at - 1] > 0]
    candidates = [Ranked(token, values[at] - offset, int(ranks[at])) for at, token in weighed]
    best = enumerate(zip(likeliest, likeliest_values[: question.num_likeliest], strict=False), 1)
    ranked = [Ranked(int(token), value - offset, rank) for rank, (token, value) in best if value > -math.inf]
    return Answer(chosen, pick_scores, probs, candidates, ranked)

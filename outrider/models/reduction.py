"""What scorers and drafters want to know of a row of logits. It is worked out wherever the logits lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outrider.models.logits import Row, log_normalizer
from outrider.models.noise import leaders
from outrider.sched.messages import Ranked

MISSING_LOGIT = -1e4  # of a token that only the target has
_MAX_LISTED = 64  # kernels find the likeliest tokens one at a time, so a longer list is sorted on the host


class Question(NamedTuple):
    place: int  # which row of the logits
    row: Row | None  # None for a prompt's row, to which no sampling option applies
    num_picks: int = 1
    noisy: bool = True  # whether a sampled request's picks are made under its noise
    named: Sequence[int] = ()  # tokens that are weighed and ranked, and never picked
    num_likeliest: int | None = None  # None: no logprobs at all
    mode: str = "raw_logprobs"


class Answer(NamedTuple):
    picks: list[int]  # best first, and only tokens that can be chosen
    pick_scores: list[float]
    named_probs: list[float]
    candidates: list[Ranked]  # the first pick, then the named tokens that can be chosen
    likeliest: list[Ranked]


# By a question's number. Raises `ServiceError` for a `Row` whose logits are not finite.
Answers = Callable[[int], Answer]


class DeviceLogits(ABC):
    """Float32 [wanted rows, vocabulary] on a device, whose pass may still be running."""

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A copy on the host, for checks."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def answer(self, questions: Sequence[Question], vocab_size: int | None) -> Answers:
        """Waits for the pass, and brings all answers to the host in one copy."""


Logits = np.ndarray | DeviceLogits


def answer(logits: Logits, questions: Sequence[Question], vocab_size: int | None = None) -> Answers:
    """Rows are first cut or padded to `vocab_size`. On the host, an answer that nobody reads costs nothing."""
    if isinstance(logits, DeviceLogits):
        return _answer_on_device(logits, questions, vocab_size)
    rows = logits[:, :vocab_size]
    if vocab_size and (missing := vocab_size - rows.shape[1]):
        rows = np.pad(rows, ((0, 0), (0, missing)), constant_values=MISSING_LOGIT)
    return lambda number: _answer(questions[number], rows[questions[number].place])


def _answer_on_device(logits: DeviceLogits, questions: Sequence[Question], vocab_size: int | None) -> Answers:
    """A pick always comes from the device, so that asking for logprobs cannot change it."""
    if not any(map(_needs_sorting, questions)):
        return logits.answer(questions, vocab_size)
    short = [question._replace(num_likeliest=0) if _needs_sorting(question) else question for question in questions]
    on_device, on_host = logits.answer(short, vocab_size), answer(np.asarray(logits), questions, vocab_size)

    def combined(number: int) -> Answer:
        found = on_device(number)
        return found._replace(likeliest=on_host(number).likeliest) if _needs_sorting(questions[number]) else found

    return combined


def _needs_sorting(question: Question) -> bool:
    return (question.num_likeliest or 0) > _MAX_LISTED


def _answer(question: Question, logits: np.ndarray) -> Answer:
    row, named = question.row, list(question.named)
    if row is None:
        return Answer([], [], [], *_rank(question, logits, named))
    outside = scores = row.scores(logits)
    named_probs: list[float] = []
    if named:
        probs = np.exp(scores - scores.max(), dtype=np.float64)
        named_probs = (probs[named] / probs.sum()).tolist()
        outside = scores.copy()
        outside[named] = -np.inf
    picks, pick_scores = (row.leaders if question.noisy else leaders)(outside, question.num_picks)
    if question.num_likeliest is None:
        return Answer(picks, pick_scores, named_probs, [], [])
    choices = picks[:1] + [token for token, prob in zip(named, named_probs, strict=True) if prob > 0]
    values = scores if question.mode.startswith("processed") else logits
    return Answer(picks, pick_scores, named_probs, *_rank(question, values, choices))


def _rank(question: Question, values: np.ndarray, tokens: list[int]) -> tuple[list[Ranked], list[Ranked]]:
    offset = log_normalizer(values) if question.mode.endswith("logprobs") else 0

    def ranked(token: int, rank: int) -> Ranked:
        return Ranked(token, float(values[token] - offset), rank)

    def rank_of(token: int) -> int:  # ties go to the lowest id
        return 1 + int(
            np.count_nonzero(values[:token] >= values[token]) + np.count_nonzero(values[token:] > values[token])
        )

    if _needs_sorting(question):
        order = np.argsort(-values, kind="stable")[: question.num_likeliest]
        likeliest = order[values[order] > -np.inf].tolist()
    else:
        likeliest = leaders(values, question.num_likeliest)[0] if question.num_likeliest else []
    return [ranked(token, rank_of(token)) for token in tokens], [ranked(t, rank) for rank, t in enumerate(likeliest, 1)]

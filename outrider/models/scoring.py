"""Reduces a request's rows of logits to the few numbers that the sampler needs."""

from collections.abc import Iterator

import numpy as np

from outrider.models.logits import Row
from outrider.models.reduction import Answers, Question
from outrider.models.stream import Stream
from outrider.sched.draft import Draft
from outrider.sched.messages import RowScore


def ask_prompt(stream: Stream, positions: range, first: int, mode: str) -> Iterator[Question]:
    """The rows of logits from `first` on predict the prompt's tokens at `positions`."""
    num_likeliest = stream.sampling.prompt_logprobs or 0
    for place, position in enumerate(positions, first):
        yield Question(place, None, 0, False, [stream.tokens[position]], num_likeliest, mode)


def ask_rows(stream: Stream, draft: Draft, masks: bytes | None, first: int, mode: str) -> Iterator[Question]:
    """From `first` on, the logits have a row for the last committed token and one for each guess."""
    words = np.frombuffer(masks, np.int32).reshape(1 + len(draft), -1) if masks else None
    for index, path in enumerate(draft.paths()):
        row = Row(stream, path, None if words is None else words[index])
        yield Question(first + index, row, 1, True, _support(draft, index), stream.sampling.logprobs, mode)


def score_rows(stream: Stream, draft: Draft, answers: Answers, first: int) -> dict[int, RowScore]:
    """Reads only the rows that an accepted path can reach."""
    rows: dict[int, RowScore] = {}
    reachable = {0}
    for index in range(1 + len(draft)):
        if index not in reachable:
            continue
        picks, _, probs, candidates, likeliest = answers(first + index)
        rows[index] = RowScore(picks[0] if picks else None, probs, candidates, likeliest)
        choices = picks + [token for token, prob in zip(_support(draft, index), probs, strict=True) if prob > 0]
        reachable.update(
            guess + 1
            for guess, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True))
            if parent + 1 == index and token in choices and token not in stream.sampling.end_tokens
        )
    return rows


def _support(draft: Draft, row: int) -> list[int]:
    return draft.supports[row].tokens if row < len(draft.supports) else []

"""Reduces a request's rows of logits to the few numbers that the sampler needs."""

import numpy as np

from outrider.models.logits import Row, log_normalizer
from outrider.models.noise import leaders
from outrider.models.stream import Stream
from outrider.sched.draft import Draft
from outrider.sched.messages import Ranked, RowScore


def score_rows(
    stream: Stream, draft: Draft, logits: np.ndarray, masks: np.ndarray | None, mode: str
) -> dict[int, RowScore]:
    """`logits` has a row for the last committed token and one for each guess."""
    rows: dict[int, RowScore] = {}
    reachable = {0}
    for index, path in enumerate(draft.paths()):
        if index not in reachable:
            continue
        row = Row(stream, path, None if masks is None else masks[index])
        support = draft.supports[index].tokens if index < len(draft.supports) else []
        rows[index], choices = _score_row(row, logits[index], support, mode)
        reachable.update(
            guess + 1
            for guess, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True))
            if parent + 1 == index and token in choices and token not in stream.sampling.end_tokens
        )
    return rows


def _score_row(row: Row, logits: np.ndarray, support: list[int], mode: str) -> tuple[RowScore, list[int]]:
    """Also returns the tokens that the sampler may choose here."""
    outside = scores = row.scores(logits)
    support_probs: list[float] = []
    if support:
        probs = np.exp(scores - scores.max(), dtype=np.float64)
        support_probs = (probs[support] / probs.sum()).tolist()
        outside = scores.copy()
        outside[support] = -np.inf
    picks, _ = row.leaders(outside, 1)
    choices = picks + [token for token, prob in zip(support, support_probs, strict=True) if prob > 0]
    candidates: list[Ranked] = []
    likeliest: list[Ranked] = []
    if (num_likeliest := row.stream.sampling.logprobs) is not None:
        values = scores if mode.startswith("processed") else logits
        candidates, likeliest = _rank(values, choices, num_likeliest, mode)
    return RowScore(picks[0] if picks else None, support_probs, candidates, likeliest), choices


def score_prompt(tokens: list[int], logits: np.ndarray, num_likeliest: int, mode: str) -> list[list[Ranked]]:
    """Row i of `logits` predicts `tokens[i]`. No sampling option applies to a prompt."""
    ranked = (_rank(row, [token], num_likeliest, mode) for token, row in zip(tokens, logits, strict=True))
    return [own + likeliest for own, likeliest in ranked]


def _rank(values: np.ndarray, tokens: list[int], num_likeliest: int, mode: str) -> tuple[list[Ranked], list[Ranked]]:
    offset = log_normalizer(values) if mode.endswith("logprobs") else 0

    def ranked(token: int, rank: int) -> Ranked:
        return Ranked(token, float(values[token] - offset), rank)

    def rank_of(token: int) -> int:  # ties go to the lowest id
        return 1 + int(
            np.count_nonzero(values[:token] >= values[token]) + np.count_nonzero(values[token:] > values[token])
        )

    likeliest = leaders(values, num_likeliest)[0] if num_likeliest else []
    return [ranked(token, rank_of(token)) for token in tokens], [ranked(t, rank) for rank, t in enumerate(likeliest, 1)]

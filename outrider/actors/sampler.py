"""The sampler role: it decides which guesses stand, and which token follows them."""

import random

from outrider.sched import messages as m
from outrider.sched.draft import ROOT, Support


class Sampler:
    def __init__(self, _spec: None, send: m.Send) -> None:
        self._send = send
        self._random = random.Random()  # the ratio rule must not share noise with the drafter or the scorer

    def handle(self, envelope: m.Envelope) -> None:
        if isinstance(scores := envelope.message, m.Scores):
            verdicts = [judge(item, self._random) for item in scores.items]
            self._send(m.SCHEDULER, m.Verdicts(scores.step, verdicts, scores.timing))

    def close(self) -> None:
        pass


def judge(item: m.ItemScores, generator: random.Random) -> m.Verdict:
    """Follows the draft for as long as the token chosen at each row was guessed."""
    draft = item.draft
    guess_after = {place: guess for guess, place in enumerate(zip(draft.parents, draft.tokens, strict=True))}
    path: list[int] = []
    tokens: list[int] = []
    logprobs: list[list[m.Ranked]] = []
    last = ROOT
    while row := item.rows.get(last + 1):
        if row.support_probs:  # in a chain, the guess after row i is guess i
            token = choose_by_ratio(draft.tokens[last + 1], draft.supports[last + 1], row, generator)
        else:
            assert row.pick is not None
            token = row.pick
        tokens.append(token)
        if row.candidates:
            logprobs.append([next(entry for entry in row.candidates if entry.token == token), *row.likeliest])
        if (last, token) not in guess_after:
            break
        last = guess_after[last, token]
        path.append(last)
    return m.Verdict(item.key, path, tokens, logprobs, item.prompt_logprobs, item.failure)


def choose_by_ratio(guess: int, q: Support, row: m.RowScore, generator: random.Random) -> int:
    """Accepts with probability min(1, p/q), or else draws from the residual max(p - q, 0)."""
    p = row.support_probs
    at = q.tokens.index(guess)
    if generator.random() * q.probs[at] < p[at]:
        return guess
    tokens, weights = list(q.tokens), [max(0.0, target - draft) for target, draft in zip(p, q.probs, strict=True)]
    if row.pick is not None:
        tokens.append(row.pick)
        weights.append(max(0.0, 1 - sum(p)))
    # The residual is empty only where p and q differ by rounding alone.
    return generator.choices(tokens, weights)[0] if any(weights) else generator.choices(q.tokens, p)[0]

"""The sampler role: rejection sampling, which accepts draft tokens and adds the bonus token."""

import random

from outrider.protocol import messages as m
from outrider.protocol.draft import ROOT, Support


class Sampler:
    def __init__(self, send: m.Send) -> None:
        self._send = send
        self._random = random.Random()  # the ratio rule must not share noise with the drafter or the scorer

    def handle(self, envelope: m.Envelope) -> None:
        if isinstance(scores := envelope.message, m.Scores):
            results = [rejection_sample(item, self._random) for item in scores.items]
            self._send(m.SCHEDULER, m.VerifyResults(scores.step, results, scores.timing))

    def close(self) -> None:
        pass


def rejection_sample(item: m.RequestScores, generator: random.Random) -> m.VerifyResult:
    """Follows the draft for as long as the token chosen at each position is one of its draft tokens."""
    draft = item.draft
    child_of = {edge: index for index, edge in enumerate(zip(draft.parents, draft.tokens, strict=True))}
    path: list[int] = []
    tokens: list[int] = []
    logprobs: list[list[m.TokenLogprob]] = []
    last = ROOT
    while score := item.positions.get(last + 1):
        if score.support_probs:  # such a draft is a chain, so the next draft token has the next index
            token = choose_by_ratio(draft.tokens[last + 1], draft.supports[last + 1], score, generator)
        else:
            assert score.sampled is not None
            token = score.sampled
        tokens.append(token)
        if score.candidates:
            logprobs.append([next(entry for entry in score.candidates if entry.token == token), *score.top_logprobs])
        if (last, token) not in child_of:
            break
        last = child_of[last, token]
        path.append(last)
    return m.VerifyResult(item.key, path, tokens, logprobs, prompt_logprobs=item.prompt_logprobs, failure=item.failure)


def choose_by_ratio(draft_token: int, q: Support, score: m.PositionScore, generator: random.Random) -> int:
    """Accepts with probability min(1, p/q), or else draws from the residual max(p - q, 0)."""
    p = score.support_probs
    at = q.tokens.index(draft_token)
    if generator.random() * q.probs[at] < p[at]:
        return draft_token
    tokens, weights = list(q.tokens), [max(0.0, target - draft) for target, draft in zip(p, q.probs, strict=True)]
    if score.sampled is not None:
        tokens.append(score.sampled)
        weights.append(max(0.0, 1 - sum(p)))
    # The residual is empty only where p and q differ by rounding alone.
    return generator.choices(tokens, weights)[0] if any(weights) else generator.choices(q.tokens, p)[0]

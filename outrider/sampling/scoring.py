"""Reduces a request's logits to the few numbers that the sampler needs."""

from collections.abc import Iterator

import numpy as np

from outrider.protocol.draft import Draft
from outrider.protocol.messages import PositionScore
from outrider.sampling.processors import SamplingContext
from outrider.sampling.request_state import CachedRequestState
from outrider.sampling.sample import SamplerOutputs, SamplingMetadata


def prompt_metadata(request: CachedRequestState, positions: range, first: int, mode: str) -> Iterator[SamplingMetadata]:
    """The rows of logits from `first` on predict the prompt's tokens at `positions`."""
    count = request.sampling.prompt_logprobs or 0
    options = SamplingMetadata(0, None, num_top_tokens=0, noisy=False, num_top_logprobs=count, mode=mode)
    for row, position in enumerate(positions, first):
        yield options._replace(row_index=row, scored_tokens=[request.tokens[position]])


def verify_metadata(
    request: CachedRequestState, draft: Draft, masks: bytes | None, first: int, mode: str
) -> Iterator[SamplingMetadata]:
    """From `first` on, the logits have a row for the last committed token and one for each draft token."""
    words = np.frombuffer(masks, np.int32).reshape(1 + len(draft), -1) if masks else None
    for index, path in enumerate(draft.paths()):
        context = SamplingContext(request, path, None if words is None else words[index])
        support, num_top = _support(draft, index), request.sampling.logprobs
        yield SamplingMetadata(first + index, context, scored_tokens=support, num_top_logprobs=num_top, mode=mode)


def score_positions(
    request: CachedRequestState, draft: Draft, outputs: SamplerOutputs, first: int
) -> dict[int, PositionScore]:
    """Samples only at the positions that an accepted path can reach."""
    scores: dict[int, PositionScore] = {}
    reachable = {0}
    for index in range(1 + len(draft)):
        if index not in reachable:
            continue
        sampled, _, probs, candidates, top_logprobs = outputs(first + index)
        scores[index] = PositionScore(sampled[0] if sampled else None, probs, candidates, top_logprobs)
        choices = sampled + [token for token, prob in zip(_support(draft, index), probs, strict=True) if prob > 0]
        reachable.update(
            child + 1
            for child, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True))
            if parent + 1 == index and token in choices and token not in request.sampling.stop_token_ids
        )
    return scores


def _support(draft: Draft, index: int) -> list[int]:
    return draft.supports[index].tokens if index < len(draft.supports) else []

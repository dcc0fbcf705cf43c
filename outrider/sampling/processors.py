"""Logit processors: bias, penalties, the grammar mask, temperature and truncation, for one row of logits."""

from dataclasses import dataclass

import numpy as np

from outrider.errors import ServiceError
from outrider.protocol.messages import SamplingSpec
from outrider.sampling.noise import gumbel_top_k
from outrider.sampling.request_state import CachedRequestState

NEGLIGIBLE = 40.0  # a token this far below the best has under 1e-17 of the mass


@dataclass(slots=True)
class SamplingContext:
    """The position after a request's committed tokens and the draft tokens in `path`."""

    request: CachedRequestState
    path: tuple[int, ...]
    mask: np.ndarray | None = None  # int32 words, a set bit for a legal token

    @property
    def output_position(self) -> int:
        return self.request.num_output_tokens + len(self.path)

    @property
    def banned_tokens(self) -> list[int]:
        sampling = self.request.sampling
        return list(sampling.stop_token_ids) if self.output_position < sampling.min_tokens else []

    @property
    def is_penalized(self) -> bool:
        sampling = self.request.sampling
        return bool(sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty)

    def not_finite(self) -> ServiceError:
        return ServiceError(f"the model's logits for output token {self.output_position} are not finite")

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """Log-probabilities up to a constant, with minus infinity for a token that cannot be chosen."""
        sampling = self.request.sampling
        scores = logits.copy()
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += np.fromiter(sampling.logit_bias.values(), np.float32)
        self._penalize(scores)
        if self.mask is not None:
            legal = np.unpackbits(self.mask.view(np.uint8), count=len(scores), bitorder="little")
            scores = np.where(legal.view(np.bool_), scores, np.float32(-np.inf))
        if banned_tokens := self.banned_tokens:
            _ban(scores, banned_tokens)
        best = scores.max()
        if not np.isfinite(best):
            raise self.not_finite()
        if sampling.temperature:
            scores /= np.float32(sampling.temperature)
            _truncate(scores, best / np.float32(sampling.temperature), sampling)
        return scores

    def gumbel_top_k(self, scores: np.ndarray, count: int) -> tuple[list[int], list[float]]:
        """The best tokens under this position's noise. The first is the choice that plain decoding makes."""
        sampling = self.request.sampling
        return gumbel_top_k(scores, count, sampling.noise_key if sampling.temperature else None, self.output_position)

    def _penalize(self, scores: np.ndarray) -> None:
        sampling = self.request.sampling
        if not self.is_penalized:
            return
        generated, counts = self.request.output_counts(self.path)
        if sampling.repetition_penalty != 1:
            seen = np.concatenate([self.request.prompt_ids(), generated])
            penalty = np.float32(sampling.repetition_penalty)
            scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        scores[generated] -= np.float32(sampling.frequency_penalty) * counts + np.float32(sampling.presence_penalty)


def _ban(scores: np.ndarray, tokens: list[int]) -> None:
    """Unless a grammar leaves nothing else."""
    before = scores[tokens]
    scores[tokens] = -np.inf
    if scores.max() == -np.inf:
        scores[tokens] = before


def _truncate(scores: np.ndarray, best: np.float32, sampling: SamplingSpec) -> None:
    """Min-p, then top-k, then top-p, as in vLLM. Ties with the last score kept stay too."""
    has_top_k = 0 < sampling.top_k < len(scores)
    floor = best + np.float32(np.log(sampling.min_p) if sampling.min_p else -np.inf)
    if has_top_k or sampling.top_p < 1:
        kept = scores[scores >= max(floor, best - NEGLIGIBLE)]
        if has_top_k and sampling.top_k < len(kept):
            kept = kept[kept >= np.partition(kept, -sampling.top_k)[-sampling.top_k]]
        weights = np.exp(kept - best)
        mass = weights.sum(dtype=np.float64)
        droppable = (1 - sampling.top_p) * mass
        kept = np.sort(kept[weights >= np.float32(droppable / len(kept))])  # all the rest together can be dropped
        mass_up_to = np.cumsum(np.exp(kept - best), dtype=np.float64)
        num_dropped = np.searchsorted(mass_up_to, droppable - max(0.0, mass - mass_up_to[-1]), side="right")
        floor = kept[min(num_dropped, len(kept) - 1)]
    if floor > -np.inf:
        np.putmask(scores, scores < floor, -np.inf)


def log_normalizer(scores: np.ndarray) -> np.float32:
    best = scores.max()
    return best + np.log(np.exp(scores - best).sum())

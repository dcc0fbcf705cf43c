"""Runs a draft head as it will draft, each depth on its own earlier states, and compares it with the target."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, smooth_l1_loss

from outrider.drafters.learned.base import LearnedHead
from outrider.training.corpus import Batch

_DEPTH_DISCOUNT = 0.6
_TEACHER_TEMPERATURE = 0.7  # only the target's most probable tokens are worth proposing
_IMITATION_WEIGHT = 2.0


class _Unrolled:
    """Causal attention at depth 0. Deeper, a position also attends to its own earlier depths, as in drafting."""

    def __init__(self, sizes: list[tuple[int, int]]) -> None:
        self._sizes = sizes
        self._earlier: dict[int, list[list[tuple[Tensor, Tensor]]]] = defaultdict(list)  # by layer, depth and window

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        earlier = self._earlier[layer]
        counts = [num_learned if earlier else num_tokens for num_tokens, num_learned in self._sizes]
        earlier.append(list(zip(keys.split(counts), values.split(counts), strict=True)))
        results = []
        for own, (num_tokens, _), *depths in zip(queries.split(counts), self._sizes, *earlier, strict=True):
            visible = None
            if len(depths) > 1:
                before = own.new_ones(len(own), num_tokens, dtype=torch.bool).tril(num_tokens - len(own))
                itself = torch.eye(len(own), dtype=torch.bool, device=own.device)
                visible = torch.cat([before, *[itself] * (len(depths) - 1)], dim=1)
            seen = map(torch.cat, zip(*depths, strict=True))
            q, k, v = (each.transpose(0, 1)[None] for each in (own, *seen))
            mixed = scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, enable_gqa=True)
            results.append(mixed[0].transpose(0, 1))
        return torch.cat(results)


def predictions(head: LearnedHead, batch: Batch) -> Iterator[Tensor]:
    """For each depth, the LM head's input at the learned positions."""
    attend, positions = _Unrolled(batch.sizes).attend, batch.positions[batch.learned]
    if head.attention:
        states = head.advance(batch.hidden_states, batch.tokens, batch.positions, 0, attend)[batch.learned]
    else:
        states = head.advance(batch.hidden_states[batch.learned], batch.inputs[:, 0], positions, 0, attend)
    for depth in range(batch.inputs.shape[1]):
        if depth:
            later = (positions + depth).clamp(max=head.context - 1)
            states = head.advance(states, batch.inputs[:, depth], later, head.stage_of(depth), attend)
        yield head.predict(states, head.stage_of(depth))


class Objective:
    """Logits are only of the common tokens. Imitating the hidden state keeps those of the others in line."""

    def __init__(self, lm_head: Tensor, tokens: Tensor, final_sizes: Tensor) -> None:
        self._lm_head, self._tokens, self._final_sizes = lm_head, tokens, final_sizes

    def loss(self, head: LearnedHead, batch: Batch) -> Tensor:
        total = batch.hidden_states.new_zeros(())
        for depth, predicted in enumerate(predictions(head, batch)):
            inside = batch.labels[:, depth] >= 0
            predicted, final = predicted[inside], batch.final_states[inside, depth]
            teacher = (final / _TEACHER_TEMPERATURE @ self._lm_head.T).softmax(1)
            disagreement = cross_entropy(predicted @ self._lm_head.T, teacher, reduction="sum")
            distance = smooth_l1_loss(predicted / self._final_sizes, final / self._final_sizes, reduction="sum")
            total = total + _DEPTH_DISCOUNT**depth * (disagreement + _IMITATION_WEIGHT * distance / final.shape[1])
        return total / len(batch.learned)

    @torch.no_grad()
    def accepted(self, head: LearnedHead, batch: Batch) -> Tensor:
        """[learned positions, depths]: whether a greedy chain of draft tokens is accepted up to that depth."""
        drafted = [self._tokens[(predicted @ self._lm_head.T).argmax(1)] for predicted in predictions(head, batch)]
        return (torch.stack(drafted, dim=1) == batch.labels).cumprod(1)

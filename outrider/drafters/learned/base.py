"""What each method adds to a draft head: reading its published layouts, and starting and ending its training."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from outrider.drafters.learned.files import Files
from outrider.drafters.learned.target import Target
from outrider.drafters.learned.weights import Weights
from outrider.models.draft_head import DraftHead
from outrider.models.hidden_states import FINAL
from outrider.models.swapping import linear_of

Config = dict[str, Any]
Tensors = dict[str, Tensor]


class LearnedHead(DraftHead):
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()  # see `Weights`
    ignored: ClassVar[str] = r"rotary_emb\."  # a pattern of tensors that drafting does not need
    trained_depth: ClassVar[int]

    def __init__(self, config: Config, tensors: Tensors, target: Target) -> None:
        super().__init__()
        self.config, self.context = config, target.context
        self.aux_width = target.hidden_size * len(self.aux_layer_ids(config, target))
        self.register_buffer("columns", None)
        self.weights = Weights(tensors, self.renames)
        self._build(config, self.weights, target)
        self.weights.finish(self.ignored)

    @staticmethod
    @abstractmethod
    def recognizes(files: Files) -> bool: ...

    @staticmethod
    def aux_layer_ids(config: Config, target: Target) -> tuple[int, ...]:
        return (FINAL,)

    @staticmethod
    def trained_aux_layer_ids(target: Target) -> tuple[int, ...]:
        """Those of a head that `outrider train` makes."""
        return (FINAL,)

    @abstractmethod
    def _build(self, config: Config, weights: Weights, target: Target) -> None: ...

    @staticmethod
    @abstractmethod
    def untrained(target: Target, common_tokens: Tensor) -> tuple[Config, Tensors]:
        """A checkpoint to start from. Once trained, `predict` imitates the target's final hidden state."""

    def start_training(self, target: Target, aux_sizes: Tensor, final_sizes: Tensor) -> None:
        """The sizes are the typical magnitudes of each value that it reads and imitates, which differ a hundredfold."""
        for module in self.weights.modules.values():
            module.requires_grad_(module not in self.lm_heads)

    def trained(self) -> Tensors:
        """In the layout that vLLM reads."""
        return self.weights.current()

    def _build_embedding(self, target: Target) -> nn.Embedding:
        """The target's, unless the head has its own."""
        if shape := self.weights.shape("embed_tokens"):
            target.expect("vocabulary size", shape[0], target.vocab_size)
            table = self.weights.take("embed_tokens.weight", target.vocab_size, self.state_width)
            return nn.Embedding.from_pretrained(table)
        target.expect("embedding size", self.state_width, target.embedding.shape[1])
        return nn.Embedding.from_pretrained(target.embedding)

    def _build_lm_heads(self, names: list[str], tokens: Tensor | None, target: Target) -> None:
        """`tokens` has the target's id for each output, if the head has a vocabulary of its own."""
        if tokens is not None:
            if not 0 <= tokens.min() <= tokens.max() < target.vocab_size:
                raise target.mismatch(f"it proposes token {int(tokens.max())}, and the target has {target.vocab_size}")
            self.columns = torch.full((target.vocab_size,), len(tokens), dtype=torch.int32)
            self.columns[tokens.long()] = torch.arange(len(tokens), dtype=torch.int32)
        self.lm_heads = nn.ModuleList(_lm_head(self.weights, name, self.state_width, tokens, target) for name in names)


def token_map(config: Config, weights: Weights, target: Target) -> Tensor | None:
    """vLLM's way to a smaller vocabulary. It counts only where the config asks for one."""
    tokens = weights.take_any("token_map", None)
    return tokens if (config.get("truncated_vocab_size") or target.vocab_size) < target.vocab_size else None


def _lm_head(weights: Weights, name: str, width: int, tokens: Tensor | None, target: Target) -> nn.Linear:
    """For just `tokens`, if given. A file may keep the other rows too, or leave the layer to the target."""
    if name not in weights:
        target.expect("hidden size", width, target.hidden_size)
        return linear_of(target.output if tokens is None else target.output[tokens])
    num_rows = (weights.shape(name) or (0,))[0]
    if tokens is not None and num_rows == len(tokens):
        return weights.linear(name, num_rows, width)
    target.expect("vocabulary size", num_rows, target.vocab_size)
    layer = weights.linear(name, num_rows, width)
    return layer if tokens is None else linear_of(layer.weight[tokens])


def random_weight(num_outputs: int, num_inputs: int) -> Tensor:
    return torch.randn(num_outputs, num_inputs) * 0.5 / num_inputs**0.5


def scale_weight(layer: nn.Module, factors: Tensor) -> None:
    """The optimizer then moves numbers of one size, whatever the sizes of the layer's inputs and outputs."""
    parametrize.register_parametrization(layer, "weight", _Scaled(factors))


class _Scaled(nn.Module):
    factors: Tensor

    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self.register_buffer("factors", factors)

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.factors

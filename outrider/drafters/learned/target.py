"""What a draft head borrows from its target, and the checks that it was made for that target."""

import functools
import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from outrider.drafters.learned.files import Files
from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec
from outrider.models.loading import context_length, read_config
from outrider.models.traits import ModelTraits

_NUM_MARK_VALUES = 64
_MIN_LIKENESS = 0.8  # a fine-tune stays above it, and another model is near 0
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_COMMON_WORDS = {"base", "chat", "instruct", "model"}


class Target:
    def __init__(self, spec: ModelSpec) -> None:
        self.name = spec.checkpoint.source
        self.is_on_hub = spec.checkpoint.commit is not None
        self.whole_config = read_config(spec)
        self.config = self.whole_config.get_text_config()
        self.hidden_size: int = self.config.hidden_size
        self.vocab_size: int = self.config.vocab_size
        self.num_layers: int = self.config.num_hidden_layers
        self.context = context_length(spec, self.config)
        self._files = Files(spec.checkpoint)

    @functools.cached_property
    def embedding(self) -> Tensor:
        return self._read(self._outline.get_input_embeddings().weight)

    @functools.cached_property
    def output(self) -> Tensor:
        """With any scale of its logits folded in."""
        weight, scale = self._read(self._outline.get_output_embeddings().weight), ModelTraits(self.config).logit_scale
        return weight if scale == 1 else weight * scale

    def mark(self) -> list[float]:
        """A few of its weights, by which a head that is trained here knows it again."""
        rows = torch.linspace(0, self.vocab_size - 1, _NUM_MARK_VALUES).long()
        return self.embedding[rows, rows % self.embedding.shape[1]].tolist()

    def expect(self, quantity: str, theirs: int | None, ours: int) -> None:
        if theirs is not None and theirs != ours:
            raise self.mismatch(f"its {quantity} is {theirs}, and the target's is {ours}")

    def expect_maker(self, name: str | None, mark: list[float] | None) -> None:
        """Names are compared only on the hub, and loosely, since folders and mirrors rename a model."""
        if mark:
            if torch.cosine_similarity(torch.tensor(mark), torch.tensor(self.mark()), dim=0) < _MIN_LIKENESS:
                raise self.mismatch(f"it was trained for {name}, which has other weights")
        elif name and self.is_on_hub and _HUB_NAME.fullmatch(name) and _words(name).isdisjoint(_words(self.name)):
            raise self.mismatch(f"it was trained for {name}. To try it anyway, give the target as a folder")

    def mismatch(self, reason: str) -> ConfigError:
        return ConfigError(f"it was made for another target than {self.name}: {reason}")

    @functools.cached_property
    def _outline(self) -> Any:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.whole_config, trust_remote_code=False)

    def _read(self, weight: Tensor) -> Tensor:
        """A file may hold a tied weight under either name, and with more or fewer prefixes than the model gives it."""
        names = [name for name, each in self._outline.named_parameters(remove_duplicate=False) if each is weight]
        for length in (None, 2):
            endings = tuple("." + ".".join(name.split(".")[-length if length else 0 :]) for name in names)
            for stored in self._files.file_of_tensor:
                if f".{stored}".endswith(endings) and (tensor := self._files.tensor(stored)).shape == weight.shape:
                    return tensor
        raise ConfigError(f"the files of {self.name} have no {names[0]} for the head to share")


def _words(hub_name: str) -> set[str]:
    return set(re.findall("[a-z]{3,}", hub_name.rpartition("/")[2].casefold())) - _COMMON_WORDS

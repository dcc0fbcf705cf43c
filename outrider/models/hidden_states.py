"""The target's hidden states, which a draft head reads.

An aux layer id is a layer's number, and means the residual stream as it enters that layer. The number of layers means
the residual stream after the last layer, and `FINAL` the hidden states after the final norm.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outrider.errors import ConfigError
from outrider.models.batch import collapse_moves

FINAL = -1
STORED = torch.bfloat16  # a residual stream can overflow float16


class HiddenStateBuffer:
    """Where a forward pass leaves the hidden states of all its tokens."""

    def __init__(self, layer_ids: Sequence[int], max_num_tokens: int, hidden_size: int, device: torch.device) -> None:
        self.layer_ids = layer_ids
        self.states = torch.zeros(max_num_tokens, len(layer_ids), hidden_size, device=device)

    def outputs_of(self, layer: int) -> list[Tensor]:
        """Each is [tokens, hidden size]."""
        return [self.states[:, index] for index, layer_id in enumerate(self.layer_ids) if layer_id == layer]

    def keep(self, layer: int, hidden: Tensor) -> None:
        for out in self.outputs_of(layer):
            if hidden.shape[1] != out.shape[1]:
                raise ConfigError(f"a hidden state has {hidden.shape[1]} values, and its config says {out.shape[1]}")
            out[: len(hidden)] = hidden


class HiddenStateCache:
    """Hidden states by KV cache slot, so that a prefix cache hit or a new proposer recomputes none."""

    def __init__(self, buffer: HiddenStateBuffer, num_slots: int) -> None:
        self._buffer = buffer
        self._slots = buffer.states.new_empty((num_slots, buffer.states[0].numel()), dtype=STORED)

    @contextlib.contextmanager
    def keeping(self, addresses: Sequence[int]) -> Iterator[None]:
        """Wraps a forward pass. The addresses go to the device first, since afterwards that would wait for the pass."""
        index = self._index(addresses)
        yield
        self._slots[index] = self._buffer.states[: len(addresses)].flatten(1).to(STORED)

    def read(self, addresses: Sequence[int]) -> Tensor:
        return self._slots[self._index(addresses)].cpu()

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            sources, targets = map(self._index, collapse_moves(moves))
            self._slots[targets] = self._slots[sources]

    def _index(self, addresses: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.array(addresses, np.int64)).to(self._slots.device)


def watch_layers(decoder: Any, aux_layer_ids: Sequence[int], keep: Callable[[int, Tensor], None]) -> None:
    """Each later forward pass of the HF decoder calls `keep` with the hidden states at each id but `FINAL`."""
    for layer_id in set(aux_layer_ids) - {FINAL}:

        def hook(_layer: nn.Module, *passed: Any, layer_id: int = layer_id) -> None:
            hidden = passed[-1]  # a layer's inputs, or its result
            keep(layer_id, hidden[0] if isinstance(hidden, tuple) else hidden)

        layers = _layers_of(decoder)
        if layer_id < len(layers):
            layers[layer_id].register_forward_pre_hook(hook)
        else:
            layers[-1].register_forward_hook(hook)


def _layers_of(decoder: Any) -> nn.ModuleList:
    count = decoder.config.get_text_config().num_hidden_layers
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise ConfigError(f"it has no list of {count} layers to take hidden states from")

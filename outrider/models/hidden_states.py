"""Features: the hidden states of the target that a learned drafter reads.

A tap is a layer's number, for the residual stream as it enters that layer. The layer count stands for the stream as
it leaves the last layer, and `FINAL` for the state after the final norm.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outrider.errors import ConfigError
from outrider.models.batch import collapse_moves

FINAL = -1
STORED = torch.bfloat16  # a residual stream can overflow float16


class HiddenStateBuffer:
    """Where a pass leaves the features of all its rows."""

    def __init__(self, layers: Sequence[int], max_num_tokens: int, hidden_size: int, device: torch.device) -> None:
        self.layers = layers
        self.rows = torch.zeros(max_num_tokens, len(layers), hidden_size, device=device)

    def places_of(self, layer: int) -> list[Tensor]:
        """Each is [rows, hidden size]."""
        return [self.rows[:, index] for index, tapped in enumerate(self.layers) if tapped == layer]

    def keep(self, layer: int, hidden: Tensor) -> None:
        for place in self.places_of(layer):
            if hidden.shape[1] != place.shape[1]:
                raise ConfigError(f"a hidden state has {hidden.shape[1]} values, and its config says {place.shape[1]}")
            place[: len(hidden)] = hidden


class HiddenStateCache:
    """Features by cache slot. They last as long as its keys do, so a prefix hit or a new proposer recomputes none."""

    def __init__(self, aux_layer_ids: HiddenStateBuffer, num_slots: int) -> None:
        self._taps = aux_layer_ids
        self._slots = aux_layer_ids.rows.new_empty((num_slots, aux_layer_ids.rows[0].numel()), dtype=STORED)

    @contextlib.contextmanager
    def keeping(self, addresses: Sequence[int]) -> Iterator[None]:
        """Around a pass. The addresses go to the device first, since afterwards that would wait for the pass."""
        index = self._index(addresses)
        yield
        self._slots[index] = self._taps.rows[: len(addresses)].flatten(1).to(STORED)

    def read(self, addresses: Sequence[int]) -> Tensor:
        return self._slots[self._index(addresses)].cpu()

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            sources, targets = map(self._index, collapse_moves(moves))
            self._slots[targets] = self._slots[sources]

    def _index(self, addresses: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.array(addresses, np.int64)).to(self._slots.device)


@contextlib.contextmanager
def watching(decoder: Any, aux_layer_ids: Sequence[int]) -> Iterator[dict[int, Tensor]]:
    """Gives a dict that a stock decoder's pass fills with the residual stream at each tap but `FINAL`."""
    seen: dict[int, Tensor] = {}
    inner_taps = set(aux_layer_ids) - {FINAL}
    layers = _layers_of(decoder) if inner_taps else nn.ModuleList()
    with contextlib.ExitStack() as hooks:
        for layer_id in inner_taps:

            def note(_layer: nn.Module, *passed: Any, layer_id: int = layer_id) -> None:
                stream = passed[-1]  # a layer's inputs, or its result
                seen[layer_id] = (stream[0] if isinstance(stream, tuple) else stream).clone()

            is_entry = layer_id < len(layers)
            hook = (
                layers[layer_id].register_forward_pre_hook(note) if is_entry else layers[-1].register_forward_hook(note)
            )
            hooks.enter_context(hook)
        yield seen


def _layers_of(decoder: Any) -> nn.ModuleList:
    count = decoder.config.get_text_config().num_hidden_layers
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise ConfigError(f"it has no list of {count} layers to take hidden states from")

"""Cuts recorded answers into windows, and joins windows into batches."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from outrider.models.hidden_states import FINAL
from outrider.training.recording import Answered

_WINDOW = 64  # positions that are learned from
# Positions before a window, which are only attended to. Most are short to save time, and some are as long as in use.
_CONTEXTS = (16, 16, 32, 32, 64, 64, 128, 1024)
_MIN_VOCABULARY, _MAX_VOCABULARY = 4096, 32000


class Window(NamedTuple):
    request: int
    answer: int
    start: int  # a position in the text


class Batch(NamedTuple):
    """Pairs the target's hidden states at each position with the next token. A window's context comes before it."""

    hidden_states: Tensor
    tokens: Tensor
    positions: Tensor
    sizes: list[tuple[int, int]]  # of each window: its positions with the context, and those that are learned from
    learned: Tensor  # the indices of the latter
    # [learned positions, depths]: what the target went on with.
    inputs: Tensor  # the input token of each depth
    final_states: Tensor  # the target's last hidden state at that token
    labels: Tensor  # the token after it, or -1 past the answer's end

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(part.to(device) if isinstance(part, Tensor) else part for part in self)


class Corpus:
    def __init__(self, requests: dict[int, Answered], folder: Path, aux_layer_ids: Sequence[int], depth: int) -> None:
        self._requests, self._folder, self._aux_layer_ids, self._depth = requests, folder, aux_layer_ids, depth
        self.windows = [
            Window(number, index, start)
            for number, (prompt, answers) in requests.items()
            for index, answer in enumerate(answers)
            for start in range(len(prompt) - 1, len(prompt) + len(answer) - 2, _WINDOW)
        ]

    def batch(self, windows: Sequence[Window], chooser: random.Random | None = None) -> Batch:
        """Without a `chooser`, every window gets the longest context."""
        parts = [self._load(window, chooser.choice(_CONTEXTS) if chooser else _CONTEXTS[-1]) for window in windows]
        firsts = itertools.accumulate((len(part.tokens) for part in parts), initial=0)
        parts = [part._replace(learned=part.learned + first) for part, first in zip(parts, firsts, strict=False)]
        columns = zip(*parts, strict=True)
        return Batch._make(
            torch.cat(each) if isinstance(each[0], Tensor) else [*itertools.chain(*each)] for each in columns
        )

    def _load(self, window: Window, context: int) -> Batch:
        prompt, answers = self._requests[window.request]
        text = torch.tensor(prompt + answers[window.answer])
        first, end = max(0, window.start - context), min(window.start + _WINDOW, len(text) - 2)
        later = torch.arange(window.start + 1, end + 1)[:, None] + torch.arange(self._depth)
        inside = later.clamp(max=len(text) - 2)
        skipped = sum(map(len, answers[: window.answer]))  # the file has the earlier answers before this one
        with safe_open(file_of(self._folder, window.request), "pt") as file:

            def rows(layer_id: int, a: int, b: int) -> Tensor:
                stored, cut = file.get_slice(str(layer_id)), len(prompt)
                in_prompt = stored[min(a, cut) : min(b, cut)]
                return torch.cat([in_prompt, stored[skipped + max(a, cut) : skipped + max(b, cut)]])

            hidden_states = torch.cat([rows(layer_id, first, end) for layer_id in self._aux_layer_ids], dim=1)
            final_states = rows(FINAL, window.start, int(inside.max()) + 1)[inside - window.start]
        return Batch(
            hidden_states=hidden_states.float(),
            tokens=text[first + 1 : end + 1],
            positions=torch.arange(first, end),
            sizes=[(end - first, end - window.start)],
            learned=torch.arange(window.start - first, end - first),
            inputs=text[inside],
            final_states=final_states.float(),
            labels=text[inside + 1].where(later == inside, -1),
        )


def file_of(folder: Path, request: int) -> Path:
    return folder / f"{request}.safetensors"


def common_tokens(requests: Sequence[Answered], vocab_size: int) -> Tensor:
    """Those that the answers have more than once, topped up with the lowest ids, which are a tokenizer's commonest."""
    counts = Counter(token for request in requests for answer in request.answers for token in answer)
    chosen = {token for token, count in counts.most_common(_MAX_VOCABULARY) if count > 1}
    size = min(vocab_size, max(_MIN_VOCABULARY, 64 * -(-len(chosen) // 64)))
    others = (token for token in range(vocab_size) if token not in chosen)
    return torch.tensor(sorted([*chosen, *itertools.islice(others, size - len(chosen))]))

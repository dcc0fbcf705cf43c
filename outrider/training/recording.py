"""Runs the target over its answers, and keeps its hidden states on disk: a file for each request."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from outrider.errors import ConfigError
from outrider.models.base import Runner
from outrider.models.batch import SequenceInput
from outrider.protocol.messages import StateUpdate
from outrider.training.files import writing

_PROMPT_STATE, _ANSWER_STATE = range(2)


class Answered(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]


def is_recorded(path: Path, aux_layer_ids: Sequence[int]) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return set(map(str, aux_layer_ids)) <= set(file.keys())
    except (FileNotFoundError, SafetensorError):  # a power cut can leave one short
        return False


def record(runner: Runner, aux_layer_ids: Sequence[int], request: Answered, path: Path) -> None:
    """The file has a tensor for each layer id, with a row for each token of the prompt and then of each answer."""
    parts = [_prefill(runner, request.prompt, 0, _PROMPT_STATE)]
    parts += [_prefill(runner, answer, len(request.prompt), _ANSWER_STATE) for answer in request.answers]
    by_layer = zip(aux_layer_ids, torch.cat(parts).chunk(len(aux_layer_ids), dim=1), strict=True)
    with writing(path) as partial:
        save_file({str(layer): rows.clone(memory_format=torch.contiguous_format) for layer, rows in by_layer}, partial)


def _prefill(runner: Runner, tokens: list[int], first_slot: int, state_slot: int) -> Tensor:
    """Each answer overwrites the last one, and goes on from the prompt's KV cache and recurrent state."""
    end, block_size = first_slot + len(tokens), runner.capabilities.block_size
    if end > runner.num_blocks * block_size:
        raise ConfigError(f"too little memory: the KV cache cannot hold a text of {end} tokens")
    source = _PROMPT_STATE if first_slot else None
    for start in range(first_slot, end, runner.max_num_tokens):
        chunk = tokens[start - first_slot :][: runner.max_num_tokens]
        state = StateUpdate(source, start, state_slot, start + len(chunk)) if runner.num_states else None
        runner.forward([SequenceInput(chunk, start, range(-(-end // block_size)), logits_indices=(), state=state)])
        source = state_slot
    return runner.read_hidden_states(range(first_slot, end))

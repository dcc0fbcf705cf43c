"""The checks for learned drafters, whose faults change no reply and so must be looked for in their numbers."""

import contextlib

import msgspec
import numpy as np
import torch

from outrider.cluster.plan import make_plan
from outrider.conformance import tiny
from outrider.conformance.subject import Subject, case, expect
from outrider.devices import HOST
from outrider.devices.family import Feature
from outrider.drafters.learned.loading import HEADS
from outrider.drafters.learned.target import Target
from outrider.executor.loader import load_head_runner, load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.hidden_states import FINAL

_AUX_LAYER_IDS = (1, 0, FINAL)
_MAX_DISTANCE = 0.1  # as a share of the values' spread; a wrong layer or position is near 1
_TOKENS, _ = case(5)


def hidden_states(subject: Subject) -> None:
    spec = msgspec.structs.replace(make_plan(subject.config()).target, aux_layer_ids=_AUX_LAYER_IDS)
    if subject.is_refused(Feature.HIDDEN_STATES, lambda: load_runner(spec).close()):
        return
    with contextlib.closing(load_runner(spec)) as runner:
        runner.forward([SequenceInput(_TOKENS, 0, [1], ())])
        first = runner.capabilities.block_size
        runner.move([(first + len(_TOKENS) - 1, 0)])
        aux_states = runner.read_hidden_states([*range(first, first + len(_TOKENS) - 1), 0])
    with torch.no_grad():
        states = tiny.load_hf_model(subject.model())(torch.tensor([_TOKENS]), output_hidden_states=True).hidden_states
    for layer_id, got in zip(_AUX_LAYER_IDS, aux_states.float().chunk(len(_AUX_LAYER_IDS), dim=1), strict=True):
        expected = states[layer_id][0].numpy()
        _expect_near(got.numpy(), expected, f"the hidden states of layer {layer_id} differ from HF's")


def heads(subject: Subject) -> None:
    spec = make_plan(subject.config()).target
    on_host = msgspec.structs.replace(spec, device=HOST, device_options={}, dtype="float32")
    for method in HEADS:
        if not subject.is_refused(Feature.HIDDEN_STATES, lambda: _two_depths(spec, method)):  # noqa: B023
            _expect_near(_two_depths(spec, method), _two_depths(on_host, method), f"{method} differs from the CPU's")


def _two_depths(spec: ModelSpec, method: str) -> np.ndarray:
    """The logits of a random head after a text, and after each of two draft tokens."""
    kind, target, count = HEADS[method], Target(spec), len(_TOKENS)
    torch.manual_seed(0)
    head = kind(*kind.untrained(target, torch.arange(target.vocab_size)), target)
    aux_states, runner = torch.randn(count, head.aux_width), load_head_runner(spec, head, target.whole_config)
    states, logits = runner.run([SequenceInput(_TOKENS, 0, [0], range(count))], aux_states, 0)
    first = np.array(logits)
    _, logits = runner.run([SequenceInput([7, 9], count, [0], range(2), [count - 1] * 2)], states[[-1, -1]], 1)
    return np.concatenate([first, np.array(logits)])


def _expect_near(got: np.ndarray, expected: np.ndarray, otherwise: str) -> None:
    distance = ((got - expected).std(axis=1) / expected.std(axis=1)).max()
    expect(distance < _MAX_DISTANCE, f"{otherwise} by {distance:.0%}")

"""Every linear and scan entry point gives a non-contiguous input the bits of a contiguous one."""

import pytest
import torch

from outrider.devices.cpu.backend import CpuBackend
from outrider.models.batch import FlatBatch, SequenceInput
from outrider.models.recurrence import Recurrence
from outrider.protocol.messages import StateUpdate

NUM_TOKENS = 5
VIEWS = {
    "slice": lambda width: torch.randn(NUM_TOKENS, width + 9)[:, 3 : 3 + width],
    "transposed": lambda width: torch.randn(width, NUM_TOKENS).T,
    "every other": lambda width: torch.randn(2 * NUM_TOKENS, 2 * width)[::2, ::2],
    "repeated": lambda width: torch.randn(1, width).expand(NUM_TOKENS, width),
}
# Parameters of a channel, depth, input width, heads and groups, for 36 channels.
SHAPES = {
    "conv": (5, 3, 36),
    "conv_silu": (5, 3, 36),
    "selective": (4, 3, 78),
    "scalar_decay": (3, 3, 44, 2, 1),
    "delta": (2, 3, 46, 2, 1),
}


@pytest.fixture(params=VIEWS)
def view(request):
    torch.manual_seed(0)
    return VIEWS[request.param]


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear(view, dtype, int8):
    weight, x = torch.randn(21, 37).to(dtype), view(37)
    linear = CpuBackend(2, int8=int8).linear(weight, None)
    assert not x.is_contiguous() and torch.equal(linear(x), linear(x.contiguous()))
    torch.testing.assert_close(linear(x), x @ weight.float().T, atol=0.3 if int8 else 1e-4, rtol=0)


@pytest.mark.parametrize("kind", SHAPES)
def test_scan_and_its_replay(view, kind):
    num_parameters, *shape = SHAPES[kind]
    recurrence = Recurrence(kind, -torch.rand(36, num_parameters), *shape)
    states, x = CpuBackend(2).new_states([recurrence], 1), view(recurrence.input_width)

    def scan(rows, first, use):
        states.begin(FlatBatch([SequenceInput([0] * len(rows), first, [], (), state=use)]))
        return states.scan(0, rows)

    expected = scan(x.contiguous(), 0, StateUpdate(None, 0, 0, NUM_TOKENS))
    assert not x.is_contiguous() and torch.equal(scan(x, 0, StateUpdate(None, 0, 0, 1)), expected)
    assert torch.equal(scan(x[3:], 3, StateUpdate(0, 1, 0, NUM_TOKENS)), expected[3:])

"""Each kernel against the CPU's, and against itself in another batch."""

import math
import mmap
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from outrider.devices.cpu.backend import CpuBackend
from outrider.devices.cuda.backend import CudaBackend
from outrider.devices.cuda.kernels import matmul
from outrider.models.backend import AttentionSpec, device_of
from outrider.models.batch import FlatBatch, SequenceInput
from outrider.models.recurrence import Recurrence
from outrider.protocol.messages import StateUpdate
from tests.devices.cuda.support import DEVICE, launches_go_to
from tests.models.recurrent.test_strides import SHAPES

CPU, CUDA = CpuBackend(1), CudaBackend(DEVICE)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def strided(x):
    return x.to(DEVICE).T.contiguous().T


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("stored", "dtype", "depth"),
    [(torch.bfloat16, torch.float32, 243), (torch.bfloat16, torch.bfloat16, 1001), (torch.float16, torch.float16, 77)],
)
def test_linear(stored, dtype, depth, int8):
    weight, bias, x = (torch.randn(67, depth) / depth**0.5).to(stored), torch.randn(67), torch.randn(19, depth)
    weight[:, :32] *= 3  # so that the steps' scales differ
    linear = CudaBackend(DEVICE, dtype, int8).linear(weight, bias)
    parts, expected = linear.parts(x.to(DEVICE)), CPU.linear(weight, bias)(x.to(dtype).float())
    assert parts.shape[1] == (2 if depth > 200 else 1)
    assert_close(parts.sum(1).cpu(), expected, atol=0.1 if int8 else 2e-5, rtol=0)
    assert torch.equal(linear(strided(x)[17:]), parts[17:].sum(1))


@pytest.mark.parametrize(("dtype", "int8"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)])
def test_a_long_batch_adds_its_parts_itself_with_the_same_bits(dtype, int8, monkeypatch):
    if DEVICE.type == "cpu":  # the interpreter sums a whole step at once, where a card takes 16 inputs at a time
        monkeypatch.setattr(matmul, "_LARGE", matmul._LARGE._replace(outputs=32, step_divisor=1))
    depth = 12 * matmul.inputs_per_step(dtype) - 5
    linear = CudaBackend(DEVICE, dtype, int8).linear(torch.randn(20, depth).to(dtype), torch.randn(20))
    x = torch.randn(matmul._MIN_LARGE_ROWS, depth, device=DEVICE)
    assert (linear.parts(x[-2:]).shape[1], linear.parts(x).shape[1]) == (3, 1)
    assert torch.equal(linear(x)[-2:], linear(x[-2:]))


def test_a_card_whose_tiles_sum_differently_gets_only_the_small_one():
    linear, x, grids = CUDA.linear(torch.randn(8, 8), None), torch.randn(64, 8, device=DEVICE), []
    matmul._sums_alike.cache_clear()
    with mock.patch.object(matmul, "_matmul_in_tiles", lambda *arguments: torch.tensor([[arguments[-1].rows]])):
        assert not matmul._sums_alike(matmul._MEDIUM, x.device, x.dtype, x.dtype)
    with launches_go_to(lambda _, grid, *__: grids.append(grid)):
        linear(x)
    matmul._sums_alike.cache_clear()
    assert grids == [(4, 1, 1)]


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"])
def test_activation(name):
    x = torch.cat([3 * torch.randn(2, 1030), torch.tensor([[-200.0, 200.0]] * 2)], dim=1)
    assert_close(CUDA.activation(name)(strided(x)).cpu(), CPU.activation(name)(x), atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("centered", [False, True])
def test_norm(centered):
    x, settings = 1 + torch.randn(3, 77), (torch.randn(77), torch.randn(77) if centered else None, 0.1, centered)
    assert_close(CUDA.norm(*settings)(strided(x)).cpu(), CPU.norm(*settings)(x))


def attend(backend, cache, seqs, heads):
    cache.begin(FlatBatch(seqs))
    return cache.attend(1, *heads.to(device_of(backend)).split([6, 2, 2], dim=1)).cpu()


def filled_cache(backend, spec, heads, blocks):
    """Only stores the rows, since attending to a thousand of them would take the interpreter minutes."""
    cache = backend.new_cache([AttentionSpec(2, 1, 20, 1.0, None, None), spec], len(blocks), 32 * len(blocks))
    if backend is CPU:
        attend(backend, cache, [SequenceInput([0] * len(heads), 0, blocks, ())], heads)
    else:
        cache._memory.fill_(torch.nan)
        addresses = [32 * blocks[slot // 32] + slot % 32 for slot in range(len(heads))]
        cache._pages[1][:, addresses, :12] = heads[:, 6:].transpose(0, 1).to(cache._memory)
    return cache


@pytest.mark.parametrize(
    ("trunk", "window", "softcap", "dtype"),
    [(1086, None, None, torch.float32), (127, 70, 2.0, torch.bfloat16), (62, 2, None, torch.float16)],
)
def test_attention_over_a_tree_has_the_bits_of_a_chain(trunk, window, softcap, dtype):
    spec, cuda = AttentionSpec(6, 2, 12, 0.4, window, softcap), CudaBackend(DEVICE, dtype)
    old, new = torch.randn(trunk + 7, 10, 12).to(dtype).float().split([trunk, 7])
    blocks = torch.randperm(trunk // 32 + 3).tolist()
    spare = [blocks.pop()]
    # The tree crosses a tile's end, and its accepted path is rows 0, 2, 4 and 5. Another request goes first.
    tree = SequenceInput([0] * 6, trunk, blocks, (), [trunk + parent for parent in (-1, 0, 0, 1, 2, 4)])
    seqs, path = [SequenceInput([0], 0, spare, ()), tree], [0, 2, 4, 5]
    cache, reference = (filled_cache(backend, spec, old, blocks + spare) for backend in (cuda, CPU))
    rows = new.roll(1, 0)
    together = attend(cuda, cache, seqs, rows)
    in_one_program = cache.attend_parts(1, rows.to(DEVICE).flatten(1)[:, None], torch.float32, is_long=True)
    assert torch.equal(in_one_program.cpu().view(together.shape), together)
    assert_close(together, attend(CPU, reference, seqs, rows), atol=2e-6 if dtype == torch.float32 else 1e-2, rtol=0)

    def address(row):
        return 32 * blocks[(trunk + row) // 32] + (trunk + row) % 32

    cache.move([(address(2), address(6)), (address(6), address(1)), (address(4), address(2))])
    last = attend(cuda, cache, [SequenceInput([0], trunk + 3, blocks, ())], new[5:6])
    chain = attend(cuda, cache, [SequenceInput([0] * 4, trunk, blocks, ())], new[path])
    assert torch.equal(chain, together[1:][path]) and torch.equal(last, chain[3:])


@pytest.mark.parametrize("kind", SHAPES)
def test_scan_with_rollback_and_saves(kind):
    num_parameters, *shape = SHAPES[kind]
    limits = {"step_limits": (0.3, 0.9)} if kind == "scalar_decay" else {}
    recurrence = Recurrence(kind, -torch.rand(36, num_parameters), *shape, **limits)
    x, wrong = torch.randn(6, recurrence.input_width), torch.randn(1, recurrence.input_width)
    states, reference = CUDA.new_states([recurrence], 4), CPU.new_states([recurrence], 1)

    def scan(states, rows, *requests):
        states.begin(
            FlatBatch([SequenceInput([0] * count, first, [], (), state=use) for first, count, use in requests])
        )
        return states.scan(0, rows).cpu()

    whole = scan(states, x.to(DEVICE), (0, 6, StateUpdate(None, 0, 0, 6, [(5, 1)])))
    assert_close(whole, scan(reference, x, (0, 6, StateUpdate(None, 0, 0, 6))), atol=1e-5, rtol=1e-5)
    guessed = scan(states, strided(torch.cat([x[:4], wrong])), (0, 5, StateUpdate(None, 0, 2, 2)))
    # The first request replays two guesses. The second starts from the saved state.
    requests = [(4, 2, StateUpdate(2, 2, 2, 5)), (5, 1, StateUpdate(1, 5, 3, 5))]
    resumed = scan(states, strided(x[[4, 5, 5]]), *requests)
    assert torch.equal(guessed[:4], whole[:4]) and torch.equal(resumed, whole[[4, 5, 5]])


def test_requests_run_in_order_when_a_state_slot_changes_hands():
    states = CUDA.new_states([Recurrence("conv", torch.rand(4, 3), 1, 4)], 4)

    def side_by_side(*uses):
        states.begin(FlatBatch([SequenceInput([0], 1, [], (), state=use) for use in uses]))
        return int(states.table.words[1])

    assert side_by_side(StateUpdate(0, 1, 1, 2), StateUpdate(0, 1, 2, 2)) > 1
    assert side_by_side(StateUpdate(0, 1, 1, 2), StateUpdate(2, 1, 2, 2, [(2, 0)])) == 1
    assert side_by_side(StateUpdate(0, 1, 0, 2, [(2, 3)]), StateUpdate(3, 1, 2, 2)) == 1


def test_a_cache_of_more_than_four_billion_values():
    """On the host its pages cost nothing until they are touched."""
    spec, backend = AttentionSpec(6, 2, 12, 0.4, None, None), CudaBackend(DEVICE, torch.float16)
    heads, results = torch.randn(2, 10, 12), []
    for num_blocks in (1, 2_200_000):
        with mock.patch("torch.empty", sparse_empty if DEVICE.type == "cpu" else torch.empty):
            cache = backend.new_cache([spec, spec], num_blocks, 32)
        results.append(attend(backend, cache, [SequenceInput([0, 0], 0, [num_blocks - 1], ())], heads))
    assert cache._pages[1].numel() > 1 << 32 and torch.equal(*results)


def sparse_empty(shape, dtype, device):
    no_reserve = 0x4000
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return torch.frombuffer(pages, dtype=dtype).view(shape)

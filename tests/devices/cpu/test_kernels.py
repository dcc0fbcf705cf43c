"""The kernels against torch in float64. `test_variants.py` runs this file again for each lesser instruction set."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from outrider.devices.cpu.backend import CAN_ROUND_INPUTS, CpuBackend
from outrider.devices.cpu.kernels.isa import HAS_BF16_DOT, HAS_INT16_DOT, ISA
from outrider.models.backend import AttentionSpec
from outrider.models.batch import FlatBatch, SequenceInput

ROUNDED = [False, True] if CAN_ROUND_INPUTS else [False]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def relative_error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


def assert_batch_invariant(make_module, x):
    """Any slice of the batch, on any number of threads, has the bits that it has in the whole."""
    whole = make_module(1)(x)
    for num_threads in (1, 2, 3):
        module = make_module(num_threads)
        for count in (1, 2, 3, 5, 6, 7, 13, 14, 15, 29, len(x) - 3):
            assert torch.equal(module(x[3 : 3 + count]), whole[3 : 3 + count])
    return whole


@pytest.mark.skipif("EXPECTED_ISA" not in os.environ, reason="only when a variant is forced")
def test_the_forced_variant_is_in_use():
    assert ISA.name == os.environ["EXPECTED_ISA"]


@pytest.mark.parametrize("shape", [(1, 1), (37, 109), (530, 1031)])
@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float32, {}, 1e-6),
        (torch.float16, {}, 1e-6),
        (torch.bfloat16, {}, 1e-6),
        (torch.bfloat16, {"rounds_inputs": CAN_ROUND_INPUTS}, 3e-3 if HAS_BF16_DOT else 2e-4),
        (torch.bfloat16, {"int8": True}, 1.2e-2),
        (torch.bfloat16, {"int8": True, "rough": True}, 2e-2),
    ],
)
def test_linear(shape, dtype, options, tolerance):
    weight, bias, x = torch.randn(shape).to(dtype), torch.randn(shape[0]).to(dtype), torch.randn(45, shape[1])
    result = assert_batch_invariant(lambda threads: CpuBackend(threads, **options).linear(weight, bias), x)
    assert relative_error(result, F.linear(x.double(), weight.double(), bias.double())) < tolerance


def test_every_finite_float16_weight_is_read_exactly():
    weights = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weights = weights[weights.isfinite()]
    assert torch.equal(CpuBackend(1).linear(weights[:, None], None)(torch.ones(1, 1))[0], weights.float())


@pytest.mark.skipif(not HAS_BF16_DOT, reason="only the bfloat16 dot product has 12-bit weights")
@pytest.mark.parametrize("spread", [0, 6, 100])
def test_twelve_bit_weights_lose_nothing(spread):
    """A wide spread of exponents overflows the palettes of some blocks, or of all."""
    weight = (torch.randn(70, 200) * 2 ** (spread * (2 * torch.rand(70, 200) - 1))).bfloat16()
    weight[3, 5], weight[40, :64] = 3e38, 0
    assert torch.equal(CpuBackend(2, rounds_inputs=True).linear(weight, None)(torch.eye(200)), weight.T.float())


@pytest.mark.skipif(not HAS_INT16_DOT, reason="only AVX2 multiplies 16-bit integers")
def test_sixteen_bit_integers_keep_large_weights_and_never_overflow():
    def linear(weight):
        return CpuBackend(1, rounds_inputs=True).linear(weight.bfloat16(), None)

    weight = torch.randn(40, 200).bfloat16().float()
    read, peaks = linear(weight)(torch.eye(200)).T, weight.abs().amax(1, keepdim=True)
    allowed = torch.where(weight.abs() >= peaks / 128, 0, peaks * 2**-15)
    assert ((read - weight).abs() <= allowed + 2e-7 * weight.abs()).all()
    assert torch.allclose(
        CpuBackend(1).weight_rows(linear(weight))[torch.tensor([[39, 2]])][0], read[[39, 2]], rtol=1e-6, atol=0
    )
    highest = torch.full((1, 64), 255 / 256)
    assert linear(highest)(torch.ones(1, 64)).item() == pytest.approx(63.75, rel=1e-3)
    rows = (
        torch.randn(400, 64).sign() * (torch.rand(400, 64) < torch.rand(400, 1)) * (1 + torch.rand(400, 1))
    ).bfloat16()
    assert torch.allclose(
        linear(rows)(rows.float()).diag(), rows.float().square().sum(1), rtol=1e-3
    )  # the largest sums
    assert linear(highest)(torch.full((1, 64), torch.nan)).isnan().all()


def test_an_outlier_does_not_drown_the_other_int8_inputs():
    """Without the rotation, the error is about 0.45."""
    weight, x = torch.randn(64, 64), torch.randn(20, 64)
    x[:, 7], weight[:, 7] = 200, 0.01
    assert relative_error(CpuBackend(1, int8=True).linear(weight, None)(x), F.linear(x, weight).double()) < 0.3


@pytest.mark.parametrize("rough", [False, True])
def test_int8_matmuls_do_not_saturate(rough):
    """A vector times itself gives the largest sums. The rotation spreads a lone value evenly, and gathers others."""
    rotation = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(64)] for j in range(64)])
    sparse = torch.randn(400, 64).sign() * (torch.rand(400, 64) < torch.rand(400, 1))
    for rows in (torch.eye(64), rotation, torch.randn(200, 64), sparse @ rotation):
        result = CpuBackend(1, int8=True, rough=rough).linear(rows, None)(rows).diag()
        torch.testing.assert_close(result, rows.square().sum(1), atol=0, rtol=0.03)


def test_linear_takes_strided_and_empty_inputs():
    linear, wide = CpuBackend(2).linear(torch.randn(9, 20), None), torch.randn(6, 60)
    for view in (wide[:, 7:27], wide[:, ::3], wide[::2, :20]):
        assert torch.equal(linear(view), linear(view.contiguous()))
    assert linear(wide[:0, :20]).shape == (0, 9)


@pytest.mark.parametrize("width", [3, 109, 4099])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(width, centered):
    gain, bias, x = torch.randn(width), torch.randn(width) if centered else None, 3 * torch.randn(45, width) + 1
    result = assert_batch_invariant(lambda threads: CpuBackend(threads).norm(gain, bias, 1e-5, centered), x)
    if centered:
        exact = F.layer_norm(x.double(), [width], gain.double(), bias.double(), 1e-5)
    else:
        exact = F.rms_norm(x.double(), [width], gain.double(), 1e-5)
    assert relative_error(result, exact) < 1e-6


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("silu", F.silu),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("relu", F.relu),
        ("tanh", torch.tanh),
        ("sigmoid", torch.sigmoid),
    ],
)
def test_activation(name, reference):
    x = torch.randn(45, 4099) * torch.logspace(-3, 3, 45)[:, None]
    result = assert_batch_invariant(lambda threads: CpuBackend(threads).activation(name), x)
    torch.testing.assert_close(result, reference(x.double()).float(), rtol=2e-6, atol=1e-6)


def exact_attention(spec, queries, keys, values):
    group = spec.num_heads // spec.num_kv_heads
    keys, values = (x.double().repeat_interleave(group, dim=1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    age = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
    scores = scores.masked_fill((age < 0) | (age >= (spec.window or len(keys))), -np.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


class Attention:
    def __init__(self, spec, rounded, num_threads, length=150):
        self.cache = CpuBackend(num_threads, rounded).new_cache([spec], num_blocks=12, max_slots=200)
        generator = torch.Generator().manual_seed(1)
        heads = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
        self.inputs = [torch.randn(length, count, spec.head_size, generator=generator) for count in heads]

    def __call__(self, *seqs):
        """A sequence's tokens say which rows of `inputs` it holds."""
        batch = FlatBatch(seqs)
        self.cache.begin(batch)
        return self.cache.attend(0, *(x[batch.tokens] for x in self.inputs))


SPECS = [
    AttentionSpec(6, 2, 12, 0.3, None, None),
    AttentionSpec(2, 2, 64, 0.125, 37, None),
    AttentionSpec(5, 1, 70, 0.2, 3, 1.5),
]
BLOCKS = [7, 2, 9, 0, 4]


@pytest.mark.parametrize("rounded", ROUNDED)
@pytest.mark.parametrize("spec", SPECS)
def test_attention_is_batch_invariant_in_any_chunks(spec, rounded):
    attention = Attention(spec, rounded, 1)
    whole = attention(SequenceInput(range(150), 0, range(5), ()))
    assert relative_error(whole, exact_attention(spec, *attention.inputs)) < (6e-3 if rounded else 1e-6)
    for num_threads, chunk in ((1, 1), (2, 7), (3, 33)):
        attention = Attention(spec, rounded, num_threads)
        for start in range(0, 150, chunk):
            tokens = range(start, min(start + chunk, 150))
            result = attention(SequenceInput([5, 6, 7], 0, [11], ()), SequenceInput(tokens, start, BLOCKS, ()))
            assert torch.equal(result[3:], whole[tokens])


@pytest.mark.parametrize("rounded", ROUNDED)
@pytest.mark.parametrize("spec", SPECS)
def test_a_tree_node_has_the_bits_of_its_own_chain(spec, rounded):
    trunk, random = 55, np.random.default_rng(0)
    parents = [trunk - 1 + int(random.integers(max(0, node - 3), node + 1)) for node in range(24)]
    attention = Attention(spec, rounded, 2)
    first = attention(SequenceInput(range(trunk + 10), 0, BLOCKS, (), parents[:10]))
    result = torch.cat(
        [first, attention(SequenceInput(range(trunk + 10, trunk + 24), trunk + 10, BLOCKS, (), parents))]
    )
    for slot in range(trunk, trunk + 24):
        path = [slot]
        while path[0] >= trunk:
            path.insert(0, parents[path[0] - trunk])
        chain = Attention(spec, rounded, 1)(SequenceInput([*range(trunk - 1), *path, 149], 0, BLOCKS, ()))
        assert torch.equal(result[slot], chain[-2])

    def address(slot):
        return BLOCKS[slot // 32] * 32 + slot % 32

    attention.cache.move([(address(slot), address(target)) for target, slot in enumerate(path, trunk - 1)])
    assert torch.equal(attention(SequenceInput([149], trunk - 1 + len(path), BLOCKS, ()))[0], chain[-1])


def test_a_request_that_overflowed_does_not_spoil_its_blocks_next_owner():
    spoiler, clean = Attention(SPECS[0], False, 1), Attention(SPECS[0], False, 1)
    for x in spoiler.inputs:
        x[100:] = np.nan
    spoiler(SequenceInput(range(100, 132), 0, [0], ()))
    assert torch.equal(spoiler(SequenceInput(range(5), 0, [0], ())), clean(SequenceInput(range(5), 0, [0], ())))

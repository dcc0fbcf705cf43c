"""A model either equals the HF model, or is refused with the reason."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.masking_utils import create_chunked_causal_mask
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.olmo2 import modeling_olmo2

from outrider import ConfigError
from outrider.devices.cpu.backend import CpuBackend
from outrider.executor.loader import load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.models.rerouting import Rerouting
from tests.support.engine import random_prompt
from tests.support.tiny import FAMILIES, hf_logits, load_hf_model

TOKENS = random_prompt(60)["prompt_token_ids"]
SMALL = FAMILIES["llama"]
ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3_TEXT = FAMILIES["gemma3_text"] | {"vocab_size": 300, "final_logit_softcapping": 30.0}
# Each of these matches the HF model on a few tokens, or nearly so.
EASILY_MISTAKEN = {
    "smollm3": SMALL | ALTERNATING | {"use_sliding_window": False},  # only its mask has the window
    "moshi": SMALL | {"ffn_dim": 108, "sliding_window": 24},  # only its config has
    "olmoe": SMALL | EXPERTS | {"sliding_window": 24},  # only its attention's options have
    "hyperclovax": SMALL | {"logits_scaling": 0.95},
    "cohere2": SMALL | ALTERNATING | {"logit_scale": 0.9},
    "gemma3": {"text_config": GEMMA3_TEXT, "vision_config": VISION},
}


def runner_of(folder, **options):
    return load_runner(ModelSpec(Checkpoint(folder), num_threads=1, **options))


def assert_equals_hf(folder, tolerance=1e-4, **options):
    logits = runner_of(folder, **options).forward([SequenceInput(TOKENS, 0, range(8), range(len(TOKENS)))])
    np.testing.assert_allclose(logits, hf_logits(load_hf_model(folder), TOKENS), atol=tolerance)


@pytest.mark.parametrize("family", EASILY_MISTAKEN)
def test_windows_scales_and_caps_are_those_of_hf(tiny_model, family):
    assert_equals_hf(tiny_model(family, **EASILY_MISTAKEN[family]))


def test_layers_that_share_keys_and_values_keep_their_windows(tiny_model):
    shared = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ALTERNATING["layer_types"] * 2}
    sizes = {"global_head_dim": 16, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8}
    assert_equals_hf(tiny_model("gemma4_text", **SMALL | ALTERNATING | shared | sizes), tolerance=1e-3)


def test_a_window_is_found_however_long(tiny_model, monkeypatch):
    windows, new_cache = [], CpuBackend.new_cache

    def note(backend, layers, *sizes):
        windows.extend(layer.window for layer in layers)
        return new_cache(backend, layers, *sizes)

    monkeypatch.setattr(CpuBackend, "new_cache", note)
    long = {"sliding_window": 4096, "max_position_embeddings": 4097}
    runner_of(tiny_model("smollm3", **EASILY_MISTAKEN["smollm3"] | long), max_num_seqs=1)
    assert windows == [4096, None]


def test_longrope_passes_with_its_long_angles(tiny_model):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0], "rope_theta": 1e4}
    assert_equals_hf(tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32), max_model_len=99)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("mimo_v2_flash", ALTERNATING | {"v_head_dim": 12, "n_routed_experts": 4, "num_experts_per_tok": 2}, "sinks"),
        ("flint", ALTERNATING, "sinks"),
        ("granite_swa", ALTERNATING, "sinks"),
        (
            "stablelm",
            {"partial_rotary_factor": 0.5},
            "do not pass their arguments on to transformers' attention interface",
        ),
        ("mpt", {"d_model": 72, "n_heads": 6, "n_layers": 2}, "does not use transformers' attention interface"),
        ("bert", {}, "mask is neither causal nor a sliding window"),
        ("phimoe", {"num_local_experts": 3}, "architecture is not supported"),
    ],
)
def test_what_no_runner_reproduces_is_refused_by_name(tiny_model, family, options, reason):
    if hasattr(AutoConfig.for_model(family), "moe_intermediate_size"):
        options = options | {"moe_intermediate_size": 21}
    with pytest.raises(ConfigError, match=rf"cannot run .*\({family}\).*{reason}"):
        runner_of(tiny_model(family, **SMALL | options))


def test_an_unknown_attention_option_is_refused(tiny_model, monkeypatch):
    folder, original = tiny_model("olmo2", **SMALL), modeling_olmo2.Olmo2Attention.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2Attention, "forward", lambda *args, **kw: original(*args, **kw, tilt=0.01))
    with pytest.raises(ConfigError, match="attention uses tilt"):
        runner_of(folder)


def test_a_mask_that_differs_only_far_into_the_context_is_refused(tiny_model, monkeypatch):
    folder = tiny_model("olmo2", **SMALL, attention_chunk_size=200)
    monkeypatch.setattr(modeling_olmo2, "create_causal_mask", create_chunked_causal_mask)
    with pytest.raises(ConfigError, match="mask is neither"):
        runner_of(folder)


@pytest.mark.parametrize("name", ["erf", "logsumexp", "pow"])
def test_an_unknown_torch_function_is_refused(tiny_model, monkeypatch, name):
    folder, original = tiny_model("olmo2", **SMALL), modeling_olmo2.Olmo2MLP.forward
    arguments = {"erf": (), "logsumexp": (-1, True), "pow": (4,)}[name]
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda self, x: original(self, x) + getattr(torch, name)(x, *arguments)
    )
    with pytest.raises(ConfigError, match=f"calls torch's {name} "):
        runner_of(folder)


def test_a_slightly_wrong_swap_is_refused_in_float32(tiny_model, monkeypatch):
    linear = CpuBackend.linear
    monkeypatch.setattr(CpuBackend, "linear", lambda self, weight, bias: linear(self, weight * 1.002, bias))
    with pytest.raises(ConfigError, match=r"differ from the reference .* float32 allows"):
        runner_of(tiny_model())


def test_an_unknown_logit_scale_is_refused_even_under_the_noise_of_int8(tiny_model, monkeypatch):
    monkeypatch.setattr("outrider.models.traits.ModelTraits.logit_scale", 1.0)
    with pytest.raises(ConfigError, match="a scale and a soft cap that Outrider knows"):
        runner_of(tiny_model("granite", **SMALL, logits_scaling=1.01), quantization="int8")


def test_experts_that_clamp_large_values_are_refused(tiny_model, monkeypatch):
    folder, original = tiny_model("mixtral"), MixtralExperts.forward
    monkeypatch.setattr(MixtralExperts, "forward", lambda *args: original(*args).clamp(-500, 500))
    with pytest.raises(ConfigError, match="experts are not plain"):
        runner_of(folder)


@pytest.mark.parametrize("width", [1, 3, 8, 100])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.nn.functional.softmax(30 * x, dim=-1, dtype=torch.float32),
        lambda x: x.T.contiguous().sum(0),
        lambda x: x.mean(dim=-1, keepdim=True),
        lambda x: torch.nn.functional.layer_norm(x, x.shape[1:], eps=0.1),
        lambda x: x.abs().log() + x.abs().rsqrt() + x.pow(3),
    ],
)
def test_functions_outside_modules_are_torchs_with_the_same_bits_in_any_batch(function, width):
    rows = torch.randn(67, width, generator=torch.Generator().manual_seed(0))
    with Rerouting(CpuBackend(1)):
        together, alone = function(rows), torch.cat([function(row[None]) for row in rows])
    assert torch.equal(together, alone)
    torch.testing.assert_close(together, function(rows), atol=1e-5, rtol=1e-5)

"""Whole passes: against stock transformers, under graphs, and on a device that is not the host."""

from unittest import mock

import numpy as np
import pytest
import torch

from outrider.devices.cuda import backend as cuda
from outrider.devices.cuda import fused, graphs, tables
from outrider.errors import ConfigError
from outrider.executor.loader import load_runner
from outrider.models.base import trial_seq
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.models.loading import read_config
from outrider.models.runner import ModelRunner
from outrider.sampling.sample import SamplingMetadata, sample
from tests.devices.cuda.support import DEVICE, META, MetaCard, RecordedGraph, launches_go_to, recording, tensors_in
from tests.sampling.test_processors import context_of
from tests.support.tiny import hf_logits, load_hf_model

TEXT = [17, 250, 3, 99]


@pytest.fixture(autouse=True)
def without_trial_passes(monkeypatch):
    monkeypatch.setattr(ModelRunner, "_find_fault", lambda *_: None)


def spec_of(folder, **options):
    small = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 4}
    return ModelSpec(Checkpoint(folder), "cuda", **small | options)


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("qwen3", "float32", 1e-4),
        ("qwen2", "bfloat16", 0.1),
        ("gpt2", "float16", 0.02),
        ("granitemoehybrid", "float32", 1e-4),
        ("gemma2", "float32", 1e-4),  # by the general route
    ],
)
def test_logits_equal_stock(tiny_model, family, dtype, tolerance):
    folder = tiny_model(family, dtype=dtype)
    logits = load_runner(spec_of(folder)).forward([trial_seq(TEXT[:3], 0, [1])])
    np.testing.assert_allclose(logits, hf_logits(load_hf_model(folder), TEXT[:3]), atol=tolerance)


def test_graphs_replay_any_batch_of_their_size(tiny_model, monkeypatch):
    folder = tiny_model("bamba")
    monkeypatch.setattr(graphs, "_SIZES", [2])
    monkeypatch.setattr(tables, "_FIRST_LENGTH", 40)
    monkeypatch.setattr(cuda, "FusedPass", lambda *arguments, use_graphs: fused.FusedPass(*arguments, use_graphs=True))
    if DEVICE.type == "cpu":
        for name, stand_in in {"CUDAGraph": RecordedGraph, "graph": recording, "graph_pool_handle": object}.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
    runner = load_runner(spec_of(folder))
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as spy:
        first = np.array(runner.forward([trial_seq(TEXT[:2], 0, [1])]))
        # One row is padded to two, and its long list of blocks outgrows the table.
        second = np.array(runner.forward([trial_seq(TEXT[2:3], 2, [1] * 50)]))
        unrecorded = np.array(runner.forward([trial_seq(TEXT[:3], 0, [0])]))
    assert spy.call_count == 2 and np.array_equal(np.concatenate([first, second]), unrecorded)
    np.testing.assert_allclose(unrecorded, hf_logits(load_hf_model(folder), TEXT[:3]), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "is_fused"),
    [("llama", True), ("gpt2", True), ("bamba", True), ("gemma3_text", False), ("mamba", False), ("falcon_h1", False)],
)
def test_no_tensor_is_left_on_the_host_and_a_step_makes_one_copy_back(tiny_model, family, is_fused):
    spec = spec_of(tiny_model(family, pad_token_id=None))  # GPT-2 would look for that token, which needs values

    def check(kernel, grid, arguments, options):
        assert all(tensor.is_meta for tensor in tensors_in(arguments)), kernel

    with launches_go_to(check), mock.patch("torch.allclose", return_value=True):
        with mock.patch.object(torch.Tensor, "cpu", lambda _: torch.zeros(())):
            runner = ModelRunner(spec, read_config(spec), cuda.CudaBackend(META, torch.bfloat16, int8=True))
        with MetaCard() as model_info:
            runner.move([(3, 2)])
            logits = runner.forward([trial_seq(TEXT, 0, [1])])
            sample(
                logits,
                [SamplingMetadata(place, context_of(frequency_penalty=1.0), num_top_logprobs=2) for place in range(4)],
            )
    assert model_info.num_downloads == 1
    assert not (is_fused and model_info.num_blocking_uploads)


@pytest.fixture
def cards(monkeypatch):
    """Two cards of 80 GB, each with 60 free."""
    monkeypatch.setattr(cuda, "IS_INTERPRETED", False)
    model_info = {"device_count": 2, "get_device_name": "H100", "get_device_capability": (9, 0), "set_device": None}
    for name, value in (model_info | {"mem_get_info": (60 * 10**9, 80 * 10**9)}).items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    return torch.cuda


def create(folder, **options):
    spec = spec_of(folder, **options)
    return cuda.create(spec, read_config(spec))


@pytest.mark.parametrize(("share", "own_gb", "expected_gb"), [(0.25, 0, 20), (0.25, 5, 15), (1, 5, 60)])
def test_only_its_own_memory_counts_against_a_models_share(tiny_model, cards, monkeypatch, share, own_gb, expected_gb):
    monkeypatch.setattr(cards, "memory_reserved", lambda: own_gb * 10**9)
    backend = create(tiny_model(), device_options={"gpu_memory_utilization": share})
    assert backend.free_bytes() == expected_gb * 10**9 - 2 * 4 * 4 * 300  # less the logits


def test_a_shard_takes_the_card_of_its_rank(tiny_model, cards, monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", mock.Mock(), raising=False)
    with mock.patch.dict("os.environ"):
        _, device = cuda.collectives.LIBRARIES[create(tiny_model(), tp_size=2).collectives]("store", 1, 2)
    assert device == torch.device("cuda", 1) and cards.set_device.call_args == mock.call(1)


def test_refusals(tiny_model, cards, monkeypatch):
    with pytest.raises(ConfigError, match=r"device_options for .*graphs"):
        create(tiny_model(), device_options={"graphs": False})
    with pytest.raises(ConfigError, match="gpu_memory_utilization"):
        create(tiny_model(), device_options={"gpu_memory_utilization": 90})
    cards.get_device_capability.return_value = (7, 5)
    with pytest.raises(ConfigError, match="too old"):
        create(tiny_model())
    cards.get_device_name.side_effect = ["H100", "A100"]
    with pytest.raises(ConfigError, match="A100 and H100"):
        create(tiny_model(), tp_size=2)
    monkeypatch.setattr(cuda, "IS_ROCM", True)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5")
    with pytest.raises(ConfigError, match=r"needs 3 GPU.* sees 2.*HIP_VISIBLE_DEVICES='4,5'"):
        create(tiny_model(), tp_size=3)

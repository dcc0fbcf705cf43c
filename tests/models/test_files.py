"""Checkpoint files that change, or cannot be read."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import ConfigError
from outrider.drafters.learned.files import Files
from outrider.executor.loader import load_runner
from outrider.models.base import trial_seq
from outrider.models.checkpoint import Checkpoint, ModelSpec
from tests.support.engine import local
from tests.support.tiny import FAMILIES

EXPERTS = {"moe_intermediate_size": 21, "moe_num_experts": 4, "moe_k": 2}


def copy_of(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / "model"))


def rewrite_in_place(path):
    with path.open("r+b") as file:
        file.write(np.random.default_rng(0).normal(size=path.stat().st_size // 4).astype(np.float32).tobytes())


@pytest.mark.parametrize("is_drafter", [False, True])
def test_rewriting_the_weights_does_not_reach_a_loaded_model(tiny_model, tmp_path, is_drafter):
    source = tiny_model("ernie4_5_moe", **FAMILIES["llama"] | EXPERTS)  # no kernel packs its router's bias
    folder, seqs = copy_of(source, tmp_path), [trial_seq([5, 9, 200], 0, [0])]
    runner = load_runner(ModelSpec(Checkpoint(str(folder)), is_drafter=is_drafter, num_threads=1))
    before = np.array(runner.forward(seqs))
    rewrite_in_place(folder / "model.safetensors")
    np.testing.assert_array_equal(runner.forward(seqs), before)


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_rewriting_the_weights_does_not_reach_a_head(tmp_path, name, save):
    save({"fc.weight": torch.ones(64, 64)}, tmp_path / name)
    files = Files(Checkpoint(str(tmp_path)))
    own, borrowed = files.tensors()["fc.weight"], files.tensor("fc.weight")
    rewrite_in_place(tmp_path / name)
    assert (own == 1).all() and (borrowed == 1).all()


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json"])
def test_a_truncated_file_is_named(tiny_model, tmp_path, name, dtype):
    path = copy_of(tiny_model(), tmp_path) / name
    if not path.exists():
        torch.save(load_file(weights := path.with_name("model.safetensors")), path)
        weights.unlink()
    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(ConfigError, match=f"{path} is damaged"):
        local(path.parent, dtype=dtype)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_an_unreadable_file_is_named(tiny_model, tmp_path, dtype):
    path = copy_of(tiny_model(), tmp_path) / "model.safetensors"
    path.unlink()
    path.mkdir()  # which root cannot read either
    with pytest.raises(ConfigError, match=f"{path} is unreadable"):
        load_runner(ModelSpec(Checkpoint(str(path.parent)), dtype=dtype))


def test_a_folder_with_an_adapter_is_refused(tiny_model, tmp_path):
    folder = copy_of(tiny_model(), tmp_path)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(ConfigError, match=r"has an adapter.*merged"):
        local(folder)

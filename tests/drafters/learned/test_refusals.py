import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import ConfigError
from outrider.drafters.learned.loading import HEADS
from outrider.drafters.learned.target import Target
from outrider.drafters.spec import LEARNED_METHODS
from outrider.models.checkpoint import Checkpoint, ModelSpec
from tests.support.engine import local
from tests.support.head_layouts import LAYOUTS, publish


def start(model, folder, **speculation):
    local(model, speculative_config={"model": str(folder)} | speculation).close()


@pytest.mark.parametrize("method", LAYOUTS)
@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"hidden_size": 48}, "hidden size is 72, and the target's is 48"),
        ({"vocab_size": 320}, "is 300, and the target's is 320"),
    ],
)
def test_a_head_for_another_target(tiny_model, tmp_path, method, other, reason):
    publish(tmp_path, tiny_model(), method)
    with pytest.raises(ConfigError, match=f"{method} head .* another target .*{reason}"):
        start(tiny_model(**other), tmp_path)


def test_a_head_for_a_deeper_target(tiny_model, tmp_path):
    publish(tmp_path, tiny_model(num_hidden_layers=8), "eagle3", "speculators")
    with pytest.raises(ConfigError, match=r"reads the layers \[1, 7, 1\], and the target has 2"):
        start(tiny_model(), tmp_path)


def test_hub_names_are_compared_loosely(tiny_model):
    target = Target(ModelSpec(Checkpoint.resolve(tiny_model())))
    target.name, target.is_on_hub = "mirror/Llama-3.1-8B-Instruct-bf16", True
    target.expect_maker("meta-llama/Meta-Llama-3-8B-Instruct", None)
    target.expect_maker("../models/anything", None)
    with pytest.raises(ConfigError, match="trained for lmsys/vicuna-7b"):
        target.expect_maker("lmsys/vicuna-7b", None)


@pytest.mark.parametrize(("method", "reason"), [("medusa", "a head of the method eagle"), ("draft_model", "a head")])
def test_a_method_that_contradicts_the_checkpoint(tiny_model, tmp_path, method, reason):
    publish(tmp_path, tiny_model(), "eagle")
    with pytest.raises(ConfigError, match=f"the method is {method}, but .* is {reason}"):
        start(tiny_model(), tmp_path, method=method)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors: tensors.pop("norm.weight"), "lacks the tensor norm.weight"),
        (lambda tensors: tensors.update({"midlayer.q_norm.weight": torch.ones(3)}), "q_norm.weight, which is no part"),
        (lambda tensors: tensors.update({"fc.weight": torch.ones(72, 5)}), r"fc.weight has the shape \[72, 5\]"),
        (lambda tensors: tensors["d2t"].add_(100), "proposes token 399"),
    ],
)
def test_wrong_tensors(tiny_model, tmp_path, change, reason):
    publish(tmp_path, tiny_model(), "eagle3")
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=reason):
        start(tiny_model(), tmp_path)


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_runs_no_code(tiny_model, tmp_path):
    publish(tmp_path, tiny_model(), "medusa", "original")
    torch.save({"0.0.linear.weight": _Trap(tmp_path / "ran")}, tmp_path / "medusa_lm_head.pt")
    with pytest.raises(ConfigError, match="not safe to load"):
        start(tiny_model(), tmp_path)
    assert not (tmp_path / "ran").exists()


def test_damaged_files(tiny_model, tmp_path):
    publish(tmp_path, tiny_model(), "mlp_speculator")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    start(tiny_model(), tmp_path)
    del config["n_predict"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="n_predict"):
        start(tiny_model(), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match=r"model\.safetensors of .* is damaged"):
        start(tiny_model(), tmp_path)


def test_a_device_without_hidden_states(tiny_model, tmp_path):
    publish(tmp_path, tiny_model(), "medusa")
    with (
        mock.patch("outrider.devices.qaic.is_importable", return_value=True),
        pytest.raises(ConfigError, match="qaic does not support hidden states"),
    ):
        local(tiny_model(), device="qaic", speculative_config={"model": str(tmp_path)})


def test_each_learned_method_has_a_class():
    assert tuple(HEADS) == LEARNED_METHODS

"""What a checkpoint's files decide, and the models that are refused."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

from outrider import ConfigError, SamplingParams
from outrider.cluster.plan import make_plan
from outrider.config import Config
from outrider.protocol.messages import encode
from tests.support.engine import greedy, local, random_prompt, reply
from tests.support.tiny import FAMILIES

PROMPT = random_prompt(8)


def test_generation_config_gives_more_eos_ids_and_default_sampling(tiny_model):
    with local(tiny_model()) as llm:
        tokens = reply(llm, PROMPT, greedy()).token_ids
    generation = {"eos_token_id": [0, tokens[5]], "do_sample": True, "top_k": 1, "max_new_tokens": 30}
    with local(tiny_model(generation=generation)) as llm:
        assert (llm.get_default_sampling_params().top_k, llm.get_default_sampling_params().max_tokens) == (1, 30)
        by_default = reply(llm, PROMPT, None)
        explicit = reply(llm, PROMPT, SamplingParams(seed=1, max_tokens=6))
    assert (by_default.token_ids, by_default.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")
    assert explicit.token_ids != tokens[:6]  # as in vLLM, given parameters replace the defaults whole


def test_every_role_gets_one_commit_and_no_token(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    make_plan(Config(model=name))  # downloads, before the made-up token is set
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plan = make_plan(Config(model=name, speculative_config={"model": name}))
    commits = {role.spec.model.checkpoint.commit for role in plan.roles if hasattr(role.spec, "model")}
    assert len(commits) == 1 and len(commits.pop()) == 40
    assert b"hf_made_up" not in encode(plan.roles)


def test_a_wrong_name_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("nobody/no-such-model", "./no/such/folder"):
        with pytest.raises(ConfigError, match=f"{name}.* is neither a folder nor"):
            local(name)
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        local(tmp_path)


def test_a_quantized_checkpoint_is_refused_by_name(tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="quantized with awq"):
        local(folder)


def test_missing_weights_are_refused_and_not_made_up(tiny_model, tmp_path):
    file = Path(shutil.copytree(tiny_model(), tmp_path / "model")) / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if "1.mlp.up" not in name}, file)
    with pytest.raises(ConfigError, match=r"lacks 1 of its weights.*up_proj"):
        local(file.parent)


def test_the_fingerprint_follows_a_folders_weights(tiny_model, tmp_path):
    fingerprints = []
    for source in (tiny_model(), tiny_model(), tiny_model(seed=5)):
        with local(shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)) as llm:
            fingerprints.append(llm.info.fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_overrides": {"intermediate_size": 10**11}}, "too little memory.*for its weights"),
        ({"kv_cache_memory_bytes": 10**15}, "too little memory: kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 100_000}, "too little memory.*enough for 96 tokens"),
        ({"hf_overrides": {"rope_teta": 5}}, "'rope_teta', which is not in the model's config"),
        ({"max_model_len": 513}, "has 512 positions"),
        ({"max_model_length": 5}, "max_model_length: Extra inputs"),
        ({"speculative_config": {"lookahead": 3}}, "speculative_config.lookahead: Extra inputs"),
        ({"speculative_config": {"method": "draft_model"}}, "needs a model"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tiny_model, options, message):
    with pytest.raises(ConfigError, match=message):
        local(tiny_model(), **options)


def test_a_layer_that_mixes_tokens_unseen_is_refused(tiny_model):
    folder, original = tiny_model("olmo2", **FAMILIES["llama"]), Olmo2MLP.forward
    leaky = mock.patch.object(Olmo2MLP, "forward", lambda self, x: original(self, x + 0.01 * torch.roll(x, 1, dims=1)))
    with leaky, pytest.raises(ConfigError, match="depend on the rest of its batch"):
        local(folder)


def test_a_model_whose_forward_we_do_not_reproduce_is_refused(tiny_model):
    unscaled = mock.patch("outrider.models.hf_model.scale_and_cap", lambda logits, *_: logits)
    with unscaled, pytest.raises(ConfigError, match="differ from the reference"):
        local(tiny_model("granite", **FAMILIES["llama"], logits_scaling=2.0))

"""A service keeps the weights that it started with, whatever becomes of their folder."""

import functools
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from outrider import LLM, Config, ConfigError, ServiceError
from outrider.actors import scorer
from outrider.client.handle import Handle
from outrider.cluster.local import LocalConnection
from outrider.cluster.plan import make_plan
from outrider.models.checkpoint import Checkpoint
from tests.support.cluster import Cluster, wait_until
from tests.support.engine import greedy, local, reply


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(vocab_size=20_000), tmp_path / "model")


def change_one_weight(folder):
    """One that the quick check of a folder does not sample."""
    before, weights = Checkpoint.resolve(str(folder)), load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    for row in weights["model.embed_tokens.weight"][::7]:
        kept = row[0].item()
        row[0] += 1
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        if Checkpoint.resolve(str(folder)) == before:
            return
        row[0] = kept
    raise AssertionError("every weight is sampled")


def test_weights_that_change_while_they_load_are_refused(folder):
    def load_and_change(*arguments, load=scorer.load_target_runner):
        runner = load(*arguments)
        change_one_weight(folder)
        return runner

    with (
        mock.patch.object(scorer, "load_target_runner", load_and_change),
        pytest.raises(ConfigError, match="changed while"),
    ):
        local(folder)


@pytest.mark.slow
def test_other_weights_reach_neither_a_replacement_nor_a_second_start(folder):
    original = (folder / "model.safetensors").read_bytes()
    with Cluster() as cluster, cluster.joinable():
        options = {"address": cluster.address, "name": "policy", "recovery_timeout": 1, "num_threads": 1}
        with LLM(folder, speculative_config={"method": "none"}, **options) as llm:

            def outcome():
                try:
                    return reply(llm, "hello", greedy(logprobs=0))
                except ServiceError as error:
                    return str(error)

            calm = outcome()
            change_one_weight(folder)
            with pytest.raises(ConfigError, match="running with other weights"):
                LLM(folder, speculative_config={"method": "none"}, **options)
            [pid] = (actor["pid"] for actor in llm.status()["actors"] if actor["role"] == "scorer")
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: "loaded other weights" in str(outcome()), seconds=180)
            (folder / "model.safetensors").write_bytes(original)
            wait_until(lambda: outcome() == calm, seconds=180)


def test_weights_are_told_apart_by_the_files_that_load(tmp_path):
    def weights_id(**files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return Checkpoint.resolve(str(tmp_path)).weights_id()

    def index(shard):
        return {"model.safetensors.index.json": json.dumps({"weight_map": {"w": shard}})}

    first = weights_id(**{"config.json": "{}", "a.safetensors": "a", "b.safetensors": "b"}, **index("a.safetensors"))
    assert weights_id(**{"training_args.bin": "x", "b.safetensors": "c"}) == first
    assert len({first, weights_id(**index("b.safetensors")), weights_id(**{"b.safetensors": "d"})}) == 3


def test_a_service_does_not_start_on_other_weights_than_its_fingerprint_names(folder, tiny_model):
    plan = make_plan(Config(model=str(folder), placement="local"))
    shutil.copy(Path(tiny_model(vocab_size=20_000, seed=1), "model.safetensors"), folder)
    with pytest.raises(ConfigError, match="than the launcher"):
        Handle(functools.partial(LocalConnection, plan))

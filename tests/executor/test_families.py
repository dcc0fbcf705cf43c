"""Each style of plan, with the ranks on threads of this process, joined by Gloo."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from outrider.devices import FAMILIES
from outrider.errors import ConfigError
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.models.collectives import TPGroup
from outrider.models.loading import load_model, read_config
from outrider.models.runner import ModelRunner
from tests.support.engine import random_prompt
from tests.support.tiny import hf_logits, load_hf_model

TOKENS = random_prompt(13)["prompt_token_ids"]


def sharded_logits(folder, size, store, *passes):
    spec = ModelSpec(Checkpoint(folder), dtype="float32", num_threads=1, tp_size=size)
    models = [load_model(spec, read_config(spec)) for _ in range(size)]  # transformers cannot load on two threads

    def run(rank):
        config = read_config(spec)
        backend = FAMILIES[spec.device].create_backend(spec, config)
        runner = ModelRunner(spec, config, backend, TPGroup(backend.collectives, str(store), rank, size))
        return [runner.forward(seqs).copy() for seqs in passes]

    with (
        mock.patch("outrider.models.runner.load_model", side_effect=models),
        mock.patch("outrider.models.loading.count_weight_bytes", return_value=0),
        ThreadPoolExecutor(size) as threads,
    ):
        return next(threads.map(run, range(size)))


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("llama", 3, {"num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}),
        ("phi3", 3, {"num_key_value_heads": 3}),
        ("qwen3", 2, {}),
        ("gemma3_text", 2, {}),
        ("mixtral", 2, {}),
    ],
)
def test_logits_are_those_of_transformers_and_batch_invariant(tiny_model, tmp_path, family, size, options):
    folder = tiny_model(family, **options)
    together = [SequenceInput(TOKENS[::-1], 0, [1], []), SequenceInput(TOKENS, 0, [0], range(len(TOKENS)))]
    one_by_one = [[SequenceInput([token], slot, [0], [0])] for slot, token in enumerate(TOKENS)]
    packed, *stepwise = sharded_logits(folder, size, tmp_path / "store", together, *one_by_one)
    np.testing.assert_allclose(packed, hf_logits(load_hf_model(folder), TOKENS), atol=2e-4)
    np.testing.assert_array_equal(packed, np.concatenate(stepwise))


def test_a_recurrent_model_is_refused(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match=r"jamba.*recurrent layers need tensor_parallel_size"):
        sharded_logits(tiny_model("jamba"), 2, tmp_path / "store")

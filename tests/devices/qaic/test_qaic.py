"""The AI100's path against a stand-in that raises at any shape, slot or position that the card would get wrong."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.devices.qaic import sdk
from outrider.devices.qaic.claims import claimed
from outrider.devices.qaic.options import QaicOptions
from outrider.errors import ConfigError
from outrider.executor.loader import load_runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import Checkpoint, ModelSpec
from tests.support.engine import cheap_drafts, follow, greedy, local, random_prompt, reply, scripted
from tests.support.tiny import hf_logits, load_hf_model, save_model

SMALL = {"full_batch_size": 3, "prefill_seq_len": 16, "draft_lengths": [0, 2, 4], "claim_timeout": 0}
TEXT = random_prompt(40)["prompt_token_ids"]
_HOLD = """
from outrider.devices.qaic.claims import QaicOptions, claimed
with claimed([5], QaicOptions()) as device_ids:
    print(device_ids, flush=True)
    input()
"""


@pytest.fixture
def runtime():
    from QEfficient.generation import cloud_infer

    yield cloud_infer
    assert not cloud_infer.busy_cores.total()


def runner_of(folder, options=None, **fields):
    spec = ModelSpec(Checkpoint.resolve(str(folder)), device="qaic", device_options=SMALL | (options or {}), **fields)
    return contextlib.closing(load_runner(spec))


def outputs_of(llm, prompts, params):
    return [output.outputs[0].token_ids for output in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize("drafter", ["lookup", "gpt2", "blurred"])
def test_more_requests_than_slots_get_the_cpus_replies_from_one_shared_device(
    tiny_model, runtime, monkeypatch, drafter
):
    monkeypatch.setenv("QAIC_VISIBLE_DEVICES", "2")
    prompts = [random_prompt(length, length) for length in (1, 9, 17, 50, 33, 4)]
    params = [
        greedy(max_tokens=12, logit_bias={5: 9.0, 6: 9.0}),
        greedy(max_tokens=9, repetition_penalty=1.4, frequency_penalty=0.5),
        SamplingParams(seed=3, top_p=0.9, max_tokens=12),
        greedy(),  # to the end of its slot
        SamplingParams(seed=4, top_k=3, max_tokens=7),
        greedy(max_tokens=8, prompt_logprobs=1),
    ]
    with local(tiny_model(), max_model_len=64) as llm:
        expected = outputs_of(llm, prompts, params)
    model = {"lookup": None, "gpt2": tiny_model("gpt2"), "blurred": tiny_model(noise=0.1)}[drafter]
    roles = {"scorer": {"device_options": SMALL | {"num_cores": 10}}, "speculative_config": {"model": model}}
    if model:  # with fewer slots than the target, so that some requests go without its draft tokens
        roles["proposer"] = {"device_options": SMALL | {"num_cores": 6, "full_batch_size": 2}}
    with cheap_drafts(), local(tiny_model(), device="qaic", max_model_len=64, **roles) as llm:
        assert +runtime.busy_cores == {2: 16 if model else 10}
        assert outputs_of(llm, prompts, params) == expected
        assert llm.status()["speculation"]["accepted_tokens"] > (15 if drafter == "blurred" else 0)


def test_all_slots_decode_in_one_run_of_the_shortest_draft_length_that_fits(tiny_model, runtime):
    prompt, params = random_prompt(5), greedy(max_tokens=10)
    with local(tiny_model()) as llm:
        expected = reply(llm, prompt, params).token_ids
    with scripted(tiny_model(), follow(expected), 9, device="qaic", scorer={"device_options": SMALL}) as llm:
        runtime.runs.clear()
        assert outputs_of(llm, [prompt] * 3, params) == [expected] * 3
    # The prompts, then four draft tokens though nine are allowed, then the three that the limit leaves.
    assert runtime.runs == [(3, 5)] * 3
    with scripted(tiny_model(), follow(expected), 1, device="qaic", scorer={"device_options": SMALL}) as llm:
        runtime.runs.clear()
        assert reply(llm, prompt, params).token_ids == expected
    assert runtime.runs == [(3, 5), *[(3, 3)] * 4, (3, 1)]


@pytest.mark.parametrize("options", [{"draft_lengths": [3], "num_devices": 2}, {"full_batch_size": 1}])
def test_chunks_and_a_rollback_give_the_hf_logits(tiny_model, runtime, options):
    hf_model = load_hf_model(tiny_model("qwen3"))
    with runner_of(tiny_model("qwen3"), options) as runner:
        assert len(+runtime.busy_cores) == options.get("num_devices", 1)
        slot = [runner.num_blocks - 1]
        logits = runner.forward([SequenceInput(TEXT, 0, slot, range(33, 40))])
        np.testing.assert_allclose(logits, hf_logits(hf_model, TEXT)[33:], atol=1e-4)
        logits = runner.forward([SequenceInput([7, 8], 35, slot, [0, 1])])
        np.testing.assert_allclose(logits, hf_logits(hf_model, [*TEXT[:35], 7, 8])[35:], atol=1e-4)


def test_a_program_is_compiled_once_and_again_for_other_weights_or_options(tmp_path, monkeypatch):
    from QEfficient import compilations

    def logits(**options):
        with runner_of(tmp_path, options) as runner:
            return runner.forward([SequenceInput(TEXT, 0, [0], [39])])

    save_model(tmp_path, dtype="bfloat16")
    compilations.clear()
    first = logits()
    with monkeypatch.context() as patch:
        patch.delattr("outrider.devices.qaic.sdk.load_model")
        assert np.array_equal(logits(), first) and len(compilations) == 1
    logits(mxfp6_matmul=True)
    assert [each["mxfp6_matmul"] for each in compilations] == [False, True]
    shutil.rmtree(Path(compilations[0]["checkpoint"]).parent)
    assert np.array_equal(logits(), first) and len(compilations) == 3
    save_model(tmp_path, dtype="bfloat16", seed=1)
    np.testing.assert_allclose(logits(), hf_logits(load_hf_model(tmp_path), TEXT)[39:], atol=1e-4)


def test_the_context_and_the_slots_are_bounded(tiny_model):
    folder = tiny_model(max_position_embeddings=8192)
    with runner_of(folder, kv_cache_memory_bytes=2 * 4096 * 192) as runner:
        assert (runner.model_info.max_model_len, runner.num_blocks) == (4096, 2)
    with runner_of(folder, max_model_len=5000) as runner:
        assert (runner.model_info.max_model_len, runner.capabilities.block_size) == (5000, 5008)


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("gpt2", {}, r"\(gpt2\) on qaic: .* only for llama, qwen2, qwen3"),
        ("llama", {"dtype": "float32"}, "computes in float16"),
        ("llama", {"kv_cache_memory_bytes": 1000}, "too little memory"),
        ("llama", {"options": {"cores": 4}}, "device_options for qaic: cores"),
        ("llama", {"options": {"num_cores": 17}}, "num_cores"),
        ("llama", {"options": {"draft_lengths": [15]}}, "prefill_seq_len"),
        ("llama", {"options": {"num_devices": 5}}, r"num_devices is 5.*\[0, 1, 2, 3\]"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny_model, family, fields, reason):
    with pytest.raises(ConfigError, match=reason), runner_of(tiny_model(family), **fields):
        pass


def test_a_program_whose_shapes_disagree_is_refused_and_gives_its_device_back(tiny_model, runtime, monkeypatch):
    monkeypatch.setenv("QAIC_VISIBLE_DEVICES", "0")
    extend = runtime.QAICInferenceSession._extend

    def forgetful(session, text, tokens, positions):
        return extend(session, [0] * len(text) if positions[0] else text, tokens, positions)

    with monkeypatch.context() as patch:
        patch.setattr(runtime.QAICInferenceSession, "_extend", forgetful)
        with pytest.raises(ConfigError, match="differ from the prefill"), runner_of(tiny_model()):
            pass
    with runner_of(tiny_model()):
        assert +runtime.busy_cores == {0: 16}


def test_a_program_that_differs_from_hf_is_refused_even_from_the_cache(tiny_model, runtime, monkeypatch):
    with runner_of(tiny_model()):
        pass
    run = sdk.Program.run
    monkeypatch.setattr(sdk.Program, "run", lambda *arguments: 0.95 * run(*arguments))
    with pytest.raises(ConfigError, match="differ from the reference"), runner_of(tiny_model()):
        pass


def claim(device_ids, **options):
    return claimed(device_ids, QaicOptions(**{"claim_timeout": 0} | options))


def test_claims_never_overlap_and_one_that_fails_holds_nothing():
    with claim([0, 1, 2], num_cores=11) as first, claim([0, 1, 2], num_cores=6) as second:
        with pytest.raises(ConfigError, match="lower num_cores"), claim([0, 1, 2], num_devices=2):
            pass
        with claim([0, 1, 2]) as third, claim([0, 1, 2], num_cores=5, num_devices=2) as fourth:
            assert (first, second, third, fourth) == ([0], [1], [2], [0, 1])


def test_a_killed_process_frees_its_device():
    with subprocess.Popen([sys.executable, "-c", _HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"[5]\n"
        with claim([5, 6]) as device_ids:
            assert device_ids == [6]
        holder.kill()
        with claim([5], claim_timeout=60) as device_ids:
            assert device_ids == [5]


def test_the_sdk_is_found_though_only_qefficient_puts_it_on_the_path(runtime, monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if not folder.endswith("qaic_sdk")])
    monkeypatch.delattr("QEfficient.generation.cloud_infer")
    for name in ("qaicrt", runtime.__name__):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError):
        import qaicrt  # noqa: F401
    assert sdk.visible_devices() == [0, 1, 2, 3]


def test_a_leftover_window_in_the_config_is_no_reason_to_refuse(tiny_model):
    with runner_of(tiny_model(sliding_window=9), max_model_len=32) as runner:
        assert runner.model_info.max_model_len == 32

import json
import random
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from outrider import ConfigError
from outrider.cli import app
from outrider.drafters.learned.files import Files
from outrider.drafters.learned.loading import read_head
from outrider.drafters.learned.target import Target
from outrider.executor.loader import load_runner
from outrider.models.checkpoint import Checkpoint, ModelSpec
from outrider.models.draft_head import of_stage
from outrider.models.hidden_states import FINAL
from outrider.training.answers import read_requests
from outrider.training.corpus import Corpus, file_of
from outrider.training.objective import predictions
from outrider.training.recording import Answered, record
from outrider.training.trainer import Trainer
from tests.support.engine import greedy, ids, local
from tests.support.head_layouts import LAYOUTS, publish

QUICK = ["--num-threads", "1", "--answers-per-request", "2"]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Its layers are weak, so its next token depends mostly on the last, which is quick to learn."""
    folder = shutil.copytree(tiny_model(hidden_size=48, num_hidden_layers=3), tmp_path_factory.mktemp("weak") / "model")
    tensors = load_file(folder / "model.safetensors")
    weakened = {
        name: each * (0.002 if "o_proj" in name or "down_proj" in name else 1) for name, each in tensors.items()
    }
    del tensors
    save_file(weakened, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Bare bodies and batch lines, saved with a BOM, CRLF and a blank line."""
    bodies = [{"prompt": [2 + seed, 150 + seed], "max_tokens": 24, "ignore_eos": True} for seed in range(60)]
    lines = [*bodies[1:], {"custom_id": "a", "url": "/v1/completions", "body": bodies[0]}, {"prompt": "x", "top_k": -9}]
    file = tmp_path_factory.mktemp("data") / "requests.jsonl"
    file.write_text("\n\n".join(map(json.dumps, lines)), encoding="utf-8-sig", newline="\r\n")
    return file


def train(model, data, out, *flags):
    arguments = ["train", model, "--data", str(data), "--out", str(out), "--work-dir", str(data.parent / "work")]
    return CliRunner().invoke(app, [*arguments, *QUICK, *flags], catch_exceptions=False).output


@pytest.mark.parametrize("method", LAYOUTS)
def test_a_trained_head_drafts_what_it_learned(model, data, tmp_path, method, tiny_model):
    written, write = [], Trainer.write
    with mock.patch.object(Trainer, "write", lambda trainer, out: (written.append(trainer), write(trainer, out))):
        assert "held-back acceptance" in train(model, data, tmp_path, "--method", method, "--epochs", "8")
    drafting = {"model": str(tmp_path), "method": method, "adaptive": False, "num_speculative_tokens": 2}
    with local(model, speculative_config=drafting) as llm:
        outputs = llm.generate([ids([7, seed]) for seed in range(100, 110)], greedy(max_tokens=20), use_tqdm=False)
    steps, accepted, _ = map(
        sum, zip(*(output.metrics.spec_token_acceptance_counts for output in outputs), strict=True)
    )
    assert accepted / steps > 0.12  # an untrained head gets about one in a hundred
    # What was written computes what was trained.
    [trainer] = written
    saved = read_head(method, Files(Checkpoint.resolve(str(tmp_path))), Target(ModelSpec(Checkpoint.resolve(model))))
    batch = trainer._corpus.batch(trainer._corpus.windows[:2])
    ours, theirs = (
        [
            head.logits(each, 0)
            for each in [head.advance(batch.hidden_states, batch.tokens, batch.positions, 0, lambda _, q, k, v: q)]
        ]
        for head in (saved, trainer.head)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    with pytest.raises(ConfigError, match=r"trained for .*, which has other weights"):
        local(tiny_model(seed=1, hidden_size=48, num_hidden_layers=3), speculative_config=drafting)


@pytest.mark.parametrize(("family", "method"), [("llama", "eagle"), ("bamba", "eagle3"), ("llama", "mlp_speculator")])
def test_training_sees_what_the_equations_give(tiny_model, tmp_path, family, method):
    model, chooser = tiny_model(family), random.Random(0)
    published, spec = publish(tmp_path / "head", model, method), ModelSpec(Checkpoint.resolve(model))
    head = read_head(method, Files(Checkpoint.resolve(published.folder)), Target(spec))
    aux_layer_ids = head.aux_layer_ids(head.config, Target(spec))
    prompt, *answers = (chooser.choices(range(2, 300), k=length) for length in (21, 9, 70))
    kept = tuple({*aux_layer_ids, FINAL})
    runner = load_runner(ModelSpec(spec.checkpoint, aux_layer_ids=kept, max_num_batched_tokens=16, num_threads=1))
    record(runner, kept, Answered(prompt, answers), file_of(tmp_path, 0))
    corpus = Corpus({0: Answered(prompt, answers)}, tmp_path, aux_layer_ids, depth=3)
    batch = corpus.batch(corpus.windows)
    logits = [of_stage(head.lm_heads, depth)(each) for depth, each in enumerate(predictions(head, batch))]
    positions = [(prompt + answer, end) for answer in answers for end in range(22, 21 + len(answer))]
    assert len(positions) == len(batch.learned)
    for row, (text, end) in list(enumerate(positions))[::5]:
        for depth in range(min(3, len(text) - end)):
            expected = published.logits(text[:end], text[end : end + depth])
            torch.testing.assert_close(logits[depth][row], expected[expected.isfinite()], atol=0.05, rtol=0)
            assert batch.labels[row, depth] == text[end + depth]


def test_an_interrupted_run_resumes_to_the_same_weights(model, data, tmp_path):
    train(model, data, tmp_path / "calm", "--epochs", "2")
    step, steps = Trainer._step, []

    def failing_once(trainer, windows, number, num_steps):
        steps.append(number)
        if steps == [0, 1, 2, 3]:
            raise InterruptedError
        return step(trainer, windows, number, num_steps)

    with mock.patch.object(Trainer, "_step", failing_once), mock.patch("outrider.training.trainer._SAVE_SECONDS", 0):
        with pytest.raises(InterruptedError):
            train(model, data, tmp_path / "resumed", "--epochs", "2")
        with mock.patch("outrider.training.answers.LLM") as answering:
            train(model, data, tmp_path / "resumed", "--epochs", "2")
    assert steps[:6] == [0, 1, 2, 3, 3, 4] and not answering.called
    calm, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("calm", "resumed"))
    torch.testing.assert_close(resumed, calm, atol=0, rtol=0)
    with pytest.raises(ConfigError, match="already holds a model"):
        train(model, data, tmp_path / "calm")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"prompt": "a"}\n{"prompt', "line 2"),
        ('{"prompt": "a", "max_tokens": 5}', "too little"),
        ("", "no requests"),
        ('{"prompt": "a"}\n{"prompt": "b", "colour": 1}\n{"prompt": "c", "colour": 1}', "failed. The first: .*colour"),
    ],
)
def test_bad_data(model, tmp_path, text, reason):
    (tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(ConfigError, match=reason):
        train(model, tmp_path / "data.jsonl", tmp_path / "out")


def test_a_logged_chat_is_answered_anew_and_once(tmp_path):
    asked = [{"role": "user", "content": "Why?"}]
    logged = [*asked, {"role": "assistant", "content": "Because."}]
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"messages": each}) for each in (logged, asked)))
    assert [request.body["messages"] for request in read_requests([tmp_path / "log.jsonl"])] == [asked]

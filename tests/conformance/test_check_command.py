"""`outrider check` on a bare machine, and the suite's power to find faults."""

import copy
import importlib.metadata
import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import msgspec
import numpy as np
import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

from outrider import ConfigError
from outrider.cli import app
from outrider.conformance import run, shapes, timing
from outrider.conformance.subject import NonconformityError, NotApplicableError, Subject, ask, case, expect_near
from outrider.conformance.suite import CHECKS
from outrider.conformance.tiny import load_hf_model
from outrider.devices.family import Family, Feature
from outrider.models.runner import ModelRunner

ROOT = Path(__file__).parents[2]
ON_THE_MACHINE = ["torch", "transformers", "triton", "numba", "numpy", "msgpack"]


def with_requirements(names):
    found, pending = {}, list(names)
    while pending:
        distribution = importlib.metadata.distribution(pending.pop())
        if found.setdefault(distribution.name, distribution) is distribution:
            needs = map(Requirement, distribution.requires or ())
            pending += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found.values()


def test_it_runs_from_a_checkout_with_only_the_documented_wheels(tmp_path):
    """The interpreter sees the standard library, and links to just those packages."""
    wheels = re.search(r"pip download .*-d wheels (.*)", (ROOT / "docs/devices.md").read_text())[1].split()
    (site := tmp_path / "site").mkdir()
    installed = Path(sysconfig.get_path("purelib"))
    for name in {file.parts[0] for each in with_requirements(ON_THE_MACHINE + wheels) for file in each.files} - {".."}:
        (site / name).symlink_to(installed / name)
    checks = ["--only=draft_model", "--only=grammar", "--dtype=bfloat16", "--benchmark", "--shape=tiny"]
    command = [sys.executable, "-S", "-m", "outrider", "check", "--device=cpu", *checks, "--bandwidth=10"]
    environment = {"PYTHONPATH": f"{ROOT}:{site}", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "check.json").read_text())
    assert [(each["outcome"], each["reason"]) for each in report["checks"]] == [
        ("passed", ""),
        ("skipped", "xgrammar is not installed"),
    ]
    ((placement, figures),) = report["benchmark"]["placements"].items()
    assert (placement, figures["plain"]["rows"], figures["verify"]["rows"]) == ("local", 1, 8)
    assert "of the memory-bandwidth limit" in done.stdout


def test_a_failed_check_fails_the_command_and_the_others_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "apart", lambda work, *arguments: work(*arguments))
    monkeypatch.setitem(CHECKS, "greedy", lambda _: 1 / 0)
    flags = ["check", "--device=cpu", "--dtype=float32", "--only=greedy", "--only=batching", f"-o{tmp_path / 'out'}"]
    assert "did not pass" in str(CliRunner().invoke(app, flags).exception)
    assert [each["outcome"] for each in json.loads((tmp_path / "out").read_text())["checks"]] == ["failed", "passed"]
    error = CliRunner().invoke(app, [*flags, "--only=speed"]).exception
    assert isinstance(error, ConfigError) and "greedy" in str(error) and "not 'speed'" in str(error)


def test_the_figures():
    timings = timing.Timings("", timing.Step(step_ms=8, pass_ms=7.5, rows=1), timing.Step(10, 9, 8))
    figures = run.figures_of(timings, num_bytes=16 * 10**9, bandwidth=4000)
    expected = {"tokens_per_second": 125, "share_of_limit": 0.5, "verify_ratio": 1.2, "plain_host_ms": 0.5}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def test_the_made_model_loads_in_transformers(tmp_path):
    num_bytes = shapes.save_llama(tmp_path, "tiny")
    weights = {name: weight for name, weight in load_hf_model(tmp_path).named_parameters() if "embed" not in name}
    assert num_bytes == 2 * sum(weight.numel() for weight in weights.values())
    assert len({weight.sum().item() for weight in weights.values() if weight.ndim > 1}) == 2 * 7 + 1


@pytest.fixture
def subject(tmp_path):
    with Subject("cpu", "float32", tmp_path) as subject:
        yield subject


def spoil_logits(monkeypatch, spoil):
    """From the moment that a model has passed its checks at load."""
    load = ModelRunner.__init__

    def load_and_spoil(runner, *arguments):
        load(runner, *arguments)
        forward = runner.forward
        runner.forward = lambda seqs: spoil(forward(seqs), seqs)

    monkeypatch.setattr(ModelRunner, "__init__", load_and_spoil)


def drifting(size):
    """Logits that depend on the number of tokens in the pass."""

    def spoil(logits, seqs):
        noise = np.random.default_rng(sum(len(seq.tokens) for seq in seqs)).standard_normal(logits.shape[1])
        return logits + (size * noise).astype(np.float32)

    return spoil


def declare_not_invariant(subject):
    subject.capabilities = msgspec.structs.replace(subject.capabilities, is_invariant=False)


def test_last_bits_fail_only_an_invariant_device(subject, monkeypatch):
    spoil_logits(monkeypatch, drifting(1e-5))
    with pytest.raises(NonconformityError, match="in their bits"):
        CHECKS["batching"](subject)
    declare_not_invariant(subject)
    CHECKS["batching"](subject)


@pytest.mark.parametrize("name", ["greedy", "penalties", "sampling", "batching", "chunking", "ngram"])
def test_larger_errors_fail_any_device(subject, monkeypatch, name):
    spoil_logits(monkeypatch, drifting(0.05))
    declare_not_invariant(subject)
    with pytest.raises(NonconformityError):
        CHECKS[name](subject)


def test_a_cache_that_is_not_compacted_fails_even_in_low_precision(subject, monkeypatch):
    monkeypatch.setattr(ModelRunner, "move", lambda *_: None)
    monkeypatch.setattr("outrider.conformance.subject.tolerance_of", lambda _: 0.3)
    declare_not_invariant(subject)
    with pytest.raises(NonconformityError):
        CHECKS["trees"](subject)


def test_other_noise_than_the_cpus_is_no_near_tie(subject, monkeypatch):
    generate = subject.plain.generate

    def reseeded(prompts, params, **options):
        return generate(prompts, [each.model_copy(update={"seed": each.seed + 9}) for each in params], **options)

    monkeypatch.setattr(subject.plain, "generate", reseeded)
    with pytest.raises(NonconformityError, match="no near-tie"):
        CHECKS["sampling"](subject)


def test_a_wrong_token_is_no_near_tie_for_having_come_earlier(subject):
    each = case(11)
    expected = ask(subject.plain, [each])[0].outputs[0]
    got = copy.deepcopy(expected)
    got.token_ids[-1] = next(token for token in got.token_ids if token != got.token_ids[-1])
    with pytest.raises(NonconformityError, match="no near-tie"):
        expect_near(got, expected, each, subject.plain, 2e-3)


def test_the_runner_up_is_a_near_tie_just_within_its_gap(subject):
    each = case(11, max_tokens=1)
    expected = ask(subject.plain, [each])[0].outputs[0]
    (_, best), (token, second) = sorted(expected.logprobs[0].items(), key=lambda item: item[1].rank)
    got, gap = copy.deepcopy(expected), best.logprob - second.logprob
    got.token_ids[0] = token
    expect_near(got, expected, each, subject.plain, 1.1 * gap)
    with pytest.raises(NonconformityError, match="no near-tie"):
        expect_near(got, expected, each, subject.plain, 0.9 * gap)


def test_real_sizes_are_skipped_without_a_card(subject):
    subject.family = Family("GPU")
    with pytest.raises(NotApplicableError, match="without a card"):
        CHECKS["real_sizes"](subject)


def test_what_a_family_lacks_it_must_refuse(subject):
    subject.family = Family(lacks=(Feature.INT8,))
    with pytest.raises(NonconformityError, match="does not refuse"):
        CHECKS["int8"](subject)

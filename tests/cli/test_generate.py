"""`outrider generate` and its config file."""

import json

import pytest
from typer.testing import CliRunner

from outrider import Config, ConfigError
from outrider.cli import app
from tests.support.engine import greedy, local, reply

FLAGS = ["--placement", "local", "--temperature", "0", "--max-tokens", "40", "--ignore-eos"]


def run(*arguments):
    result = CliRunner().invoke(app, ["generate", *arguments, *FLAGS], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_it_prints_what_the_handle_gives(tiny_model):
    with local(tiny_model()) as llm:
        raw = reply(llm, "hi", greedy(stop=["zz", "qq"], logprobs=0))
        chat = llm.chat([{"role": "user", "content": "hi"}], greedy(), use_tqdm=False)[0].outputs[0]
    drafted = run(tiny_model(), "hi", "--draft", tiny_model(), "--speculative-config", '{"adaptive": false}')
    assert drafted.stdout_bytes.decode() == chat.text + "\n"
    assert "40 tokens" in drafted.stderr and "1.0 tokens a step" not in drafted.stderr
    printed = json.loads(
        run(tiny_model(), "hi", "--raw", "--json", "--stop", "zz", "--stop", "qq", "--logprobs", "0").stdout
    )
    assert printed["outputs"][0]["cumulative_logprob"] == raw.cumulative_logprob


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_bytes(
        "\r\nmodel: é\r\n\r\nspeculative_config:\r\n  adaptive: false\r\nmax_num_seqs: 3\r\n".encode(encoding)
    )
    config = Config.from_yaml(path, max_num_seqs="4", speculative_config={"model": "small"})
    assert config == Config(model="é", max_num_seqs=4, speculative_config={"adaptive": False, "model": "small"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: [", "line 1"),
        ("- a", "must map"),
        ("model: a\nmodel: b", "duplicate key"),
        ("model: a\ntop: 1", "top: Extra"),
    ],
)
def test_a_bad_config_file_names_its_fault(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Config.from_yaml(tmp_path / "config.yaml")

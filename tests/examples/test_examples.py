"""`extract_records.py` needs a Ray cluster, so `tests/batch/test_ray_jobs.py` runs it."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

from tests.support.engine import cheap_drafts, local
from tests.support.head_layouts import publish

EXAMPLES = Path(__file__).parents[2] / "examples"

_SHOW_EVERY_HELP = """
import sys, typer
from outrider.cli import app

for command in [[], *([name] for name in typer.main.get_command(app).commands)]:
    app([*command, "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


def test_the_demo_gives_one_reply_both_ways(tiny_outrider, capsys):
    plain, speculated = runpy.run_path(f"{EXAMPLES}/demo.py")["replies"].values()
    assert (plain.metrics.num_draft_tokens, plain.outputs) == (0, speculated.outputs)
    assert capsys.readouterr().out.endswith("The replies are identical.\n")


def test_the_comparison_counts_every_token_for_four_drafters(tiny_model, tmp_path, monkeypatch, capsys):
    heads = [publish(tmp_path / method, tiny_model(), method).folder for method in ("mlp_speculator", "eagle")]
    monkeypatch.setattr(sys, "argv", ["compare_drafters.py", tiny_model(), tiny_model(noise=0.02), *heads])
    monkeypatch.setattr("outrider.LLM", local)
    with cheap_drafts():
        runpy.run_path(f"{EXAMPLES}/compare_drafters.py")["llm"].close()
    counts = [json.loads(line.partition("from")[2]) for line in capsys.readouterr().out.splitlines()]
    assert [(len(each), sum(each)) for each in counts] == [(6, 8 * 64), *[(3, 8 * 64)] * 3]
    assert counts[1][2] > 0


def test_both_clients_call_tools_and_send_back_the_whole_conversation(llm, origin, monkeypatch, capsys):
    chats, prepare = [], llm.input_processor.prepare
    monkeypatch.setattr(llm.input_processor, "prepare", lambda chat, *rest: chats.append(chat) or prepare(chat, *rest))
    monkeypatch.setattr(sys, "argv", ["tool_chat.py", f"{origin}/v1"])
    example = runpy.run_path(f"{EXAMPLES}/tool_chat.py", run_name="__main__")

    results = []
    assert [chat.tool_choice for chat in chats] == ["required", "none"] * 4
    for chat in chats[3::4]:
        assert [message["role"] for message in chat.messages] == (["user", "assistant", "tool", "assistant"] * 2)[:-1]
        for asking, answer in zip(chat.messages[1::4], chat.messages[2::4], strict=True):
            [call] = asking["tool_calls"]
            function = example["FUNCTIONS"][call["function"]["name"]]
            results.append(function(**json.loads(call["function"]["arguments"])))
            assert (answer["tool_call_id"], answer["content"]) == (call["id"], results[-1])
    assert re.findall(r"^\[tool: (.*)\]$", capsys.readouterr().out, re.MULTILINE) == results


def test_help_fits_a_terminal_and_imports_nothing_slow():
    command, environment = [sys.executable, "-c", _SHOW_EVERY_HELP], os.environ | {"COLUMNS": "80"}
    shown = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "--prefix-cache-memory-bytes" in shown.stdout  # the longest flag that takes a value is not cut short
    slow = {"aiohttp", "fastapi", "matplotlib", "numba", "numpy", "ray", "torch", "transformers", "xgrammar"}
    assert not slow.intersection(shown.stderr.split())

"""The README and the manual say nothing that the product would refuse."""

import functools
import re
import shlex
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

import outrider
from outrider import Config, SamplingParams
from outrider.cli import app
from tests.batch.support import results_of, run_job

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = typer.main.get_command(app).commands


@functools.cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_of(page, *languages):
    return [token for token in tokens_of(page) if token.type == "fence" and token.info in languages]


def spans_of(page):
    return [span for token in tokens_of(page) for span in token.children or ()]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens = tokens_of(page)
    headings = [tokens[index + 1].children for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ("".join(span.content for span in spans) for spans in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def fields_of(model, values):
    return {name: value for name, value in values.items() if name in model.model_fields}


def each_page(*languages):
    """Those with a block in one of the languages, if any are given."""
    pages = [page for page in PAGES if not languages or blocks_of(page, *languages)]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page("python")
def test_python_blocks_run(page, llm, origin, tiny_outrider, tmp_path, monkeypatch):
    """A block may use what earlier ones on its page define, and these names."""
    monkeypatch.chdir(tmp_path)
    names = {"LLM": outrider.LLM, "SamplingParams": SamplingParams, "system_prompt": "Answer briefly. " * 8}
    for block in blocks_of(page, "python"):
        names["llm"] = llm
        source = "\n" * (block.map[0] + 1) + re.sub(r"http://[\w.-]+:\d+", origin, block.content)
        exec(compile(source, page, "exec"), names)


@each_page("sh", "bash")
def test_commands_parse(page):
    lines = "".join(block.content for block in blocks_of(page, "sh", "bash")).replace("\\\n", " ")
    for name, rest in re.findall(r"(?:^\s*|-- |-m |\| |=\S+ )outrider (\S+)(.*)", lines, re.MULTILINE):
        context = COMMANDS[name].make_context(name, shlex.split(rest, comments=True))
        given = {key: value for key, value in context.params.items() if value not in (None, (), [])}
        if "config_file" in context.params:  # its flags stay text, for these two to check
            Config.model_validate({"model": "any"} | fields_of(Config, given))
            SamplingParams.model_validate({"max_tokens": None} | fields_of(SamplingParams, given))


@each_page()
def test_commands_in_the_text_exist(page):
    for span in spans_of(page):
        if span.type == "code_inline" and (match := re.match(r"outrider ([a-z]+)", span.content)):
            flags = {flag for option in COMMANDS[match[1]].params for flag in option.opts + option.secondary_opts}
            assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", span.content)) <= flags | {"--help"}, span.content


@each_page("yaml")
def test_configs_load(page, tmp_path):
    for block in blocks_of(page, "yaml"):
        (tmp_path / "config.yaml").write_text(block.content, encoding="utf-8")
        Config.from_yaml(tmp_path / "config.yaml")


def test_the_sample_batch_input_is_answered(llm, tmp_path):
    [block] = blocks_of(ROOT / "docs/batch.md", "json")
    (tmp_path / "in").write_text(block.content)
    run_job(llm, tmp_path / "in", tmp_path / "out")
    errors = [result["error"] for result in results_of((tmp_path / "out").read_bytes())]
    assert errors == [None] * block.content.count("\n")


@each_page()
def test_links_resolve(page):
    for link in filter(None, (span.attrs.get("href") or span.attrs.get("src") for span in spans_of(page))):
        parts = urlsplit(link)
        if not parts.scheme:
            target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
            assert target.exists(), link
            assert not parts.fragment or parts.fragment in anchors_of(target), link

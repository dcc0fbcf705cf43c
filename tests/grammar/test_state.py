import itertools
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

from outrider.grammar.loader import GrammarLoader
from outrider.protocol.draft import NO_DRAFT, ROOT, Draft
from tests.grammar.toy import (
    EOS_IDS,
    ID,
    PADDING,
    VOCABULARY,
    after,
    allowed,
    matches,
    random_replies,
    spec_of,
    tokens_in,
)

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
CALL = {"type": "tag", "begin": "<call>\n", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": "</call>"}
FREE_CALLS = {"format": {"type": "triggered_tags", "triggers": ["<call>"], "tags": [CALL]}}
TOKEN_CALL = CALL | {"begin": {"type": "token", "token": ID["<call>"]}, "end": {"type": "token", "token": "</call>"}}


def test_tree_masks_agree_with_the_list_of_choices(compiler):
    choices = [b"ab", b"abab", b"a12", b"true", "aé".encode()]
    grammar = compiler.compile(spec_of(choice=[choice.decode() for choice in choices])).result()

    def expected(path):
        text = b"".join(VOCABULARY.pieces[token] or b"?" for token in path)
        pieces = enumerate(VOCABULARY.pieces)
        tokens = {token for token, piece in pieces if piece and any(c.startswith(text + piece) for c in choices)}
        return tokens | (set(EOS_IDS) if text in choices else set())

    rng = random.Random(0)
    for _ in range(20):
        state, committed = grammar.start(), []
        while not committed or committed[-1] not in EOS_IDS:
            draft = Draft([], [])
            for index in range(10):
                parent = rng.randrange(ROOT, index)
                legal = sorted(expected([*committed, *draft.paths()[parent + 1]]))
                draft.parents.append(parent)
                draft.tokens.append(rng.choice([*legal, *legal, EOS_IDS[0], ord("z"), ID["<role>"], 299]))
            for path, mask in zip(draft.paths(), state.masks(draft), strict=True):
                legal = expected([*committed, *path])
                assert tokens_in(mask) == (legal or set(range(320)))
                assert (state.mask_after(path) is not None) == bool(legal)
                assert state.is_legal(path) == (not path or path[-1] in expected([*committed, *path[:-1]]))
            committed.append(rng.choice(sorted(expected(committed))))
            state.advance(committed[-1])


def test_an_illegal_token_is_refused_and_changes_nothing(compiler):
    state = compiler.compile(spec_of(regex="ab")).result().start()
    for token in (ord("b"), EOS_IDS[0], -1, 10**6):
        with pytest.raises(ValueError, match="not legal"):
            state.advance(token)
    assert allowed(state) == {ord("a"), ID["ab"]}


def test_a_dead_end_allows_only_eos(compiler):
    grammar = compiler.compile(spec_of(grammar=f'root ::= "a" Token({ID["<role>"]})')).result()
    state = after(grammar, "a")
    assert allowed(state) == set(EOS_IDS)
    state.advance(EOS_IDS[1])


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"(a*b)?\d{2,3}"}, r"(a*b)?\d{2,3}"),
        ({"regex": r"\x41b[^\x00-\x7e]"}, r"\x41b[^\x00-\x7e]"),
        ({"grammar": 'root ::= "é" ("a" | "b")+'}, "é[ab]+"),
        ({"grammar": 'start: "x" /[0-9]+/'}, r"x\d+"),
        ({"choice": ['"\\', "", "\x01a"]}, '"\\\\||\x01a'),
        ({"structural_tag": {"format": {"type": "const_string", "value": "éa<call>"}}}, "éa<call>"),
    ],
)
def test_replies_match(compiler, constraint, pattern):
    spec = spec_of(**constraint)
    for reply in random_replies(compiler.compile(spec).result()):
        assert re.fullmatch(pattern, reply)
        compiler.check(spec, reply).result()


def test_forced_text_holds_whole_characters(compiler):
    state = compiler.compile(spec_of(choice=["abé", "abè"])).result().start()
    assert state.forced_after(()) == b"ab"
    assert state.forced_after((ID["ab"], 0xC3)) == b""
    assert state.forced_after((ord("z"),)) == b""
    assert state.forced_after((ID["ab"], ID["é"], EOS_IDS[0])) == b""


def test_a_loaded_grammar_gives_the_same_masks(compiler):
    grammar = compiler.compile(spec_of("optional", structural_tag=FREE_CALLS)).result()
    copy = GrammarLoader(VOCABULARY, EOS_IDS).load(grammar.serialized)
    tokens = [ID["<think>"], ID["</think>"], ID["<call>"], *b'\n{"a": "x"}', ID["</call>"]]
    draft = Draft(tokens, list(range(ROOT, len(tokens) - 1)))
    assert np.array_equal(copy.start().masks(draft), grammar.start().masks(draft))


@pytest.mark.parametrize(
    ("tag", "begin"),
    [
        (FREE_CALLS, ("text", ID["<call>"], "\n")),
        (FREE_CALLS, ("<call>\n",)),
        ({"format": CALL}, (ID["<call>"], "\n")),
        ({"format": TOKEN_CALL}, (ID["<call>"],)),
        (
            {"triggers": ["<ca"], "structures": [{"begin": "<call>", "schema": SCHEMA, "end": "</call>"}]},
            (ID["<call>"],),
        ),
    ],
)
def test_control_tokens_are_markers_but_never_part_of_a_string(compiler, tag, begin):
    grammar = compiler.compile(spec_of(structural_tag=tag)).result()
    assert not allowed(grammar.start()) & {ID["<role>"], *PADDING}
    assert ord("x") not in allowed(after(grammar, *begin))
    assert not allowed(after(grammar, *begin, '{"a": "')) & (VOCABULARY.special_ids | PADDING)
    assert set(EOS_IDS) <= allowed(after(grammar, *begin, '{"a": ""}', ID["</call>"]))


@pytest.mark.parametrize("reasoning", ["open", "optional"])
@pytest.mark.parametrize(
    "ending", [(ID["</think>"], '\n\n{"'), ('</think>{"',), ("<", ID["</"], ID["think"], ID['>{"'])]
)
def test_the_grammar_starts_after_reasoning(compiler, reasoning, ending):
    grammar = compiler.compile(spec_of(reasoning, json=SCHEMA)).result()
    thought = (ID["<think>"], '{"a": ""}') if reasoning == "optional" else ('{"a": ""}',)
    assert not allowed(after(grammar, *thought)) & {*EOS_IDS, ID["<role>"], *PADDING}
    assert allowed(after(grammar, *thought, *ending)) == {ord("a")}
    assert allowed(after(grammar, *thought, *ending, 'a": ""}')) == set(EOS_IDS)
    assert matches(grammar, '{"a": ""}') == (reasoning == "optional")


def test_free_text_does_not_let_reasoning_end_the_reply(compiler):
    grammar = compiler.compile(spec_of("optional", structural_tag=FREE_CALLS)).result()
    assert not matches(grammar, "<think>hm")
    assert matches(grammar, "<think>hm</think>yes")


@pytest.mark.parametrize(
    ("spec", "begin"),
    [
        (spec_of(regex="[^x]*x"), ""),
        (spec_of(regex=".*"), ""),
        (spec_of(grammar="root ::= [^x]*"), ""),
        (spec_of(grammar="start: /[^x]+/"), ""),
        (spec_of(json={"type": "string", "pattern": "^[^x]*$"}), '"'),
        (spec_of(structural_tag=FREE_CALLS), ""),
        (spec_of("open", regex="a"), ""),
    ],
)
def test_the_bytes_of_a_character_agree_with_pythons_encoder(compiler, spec, begin):
    following = {}
    for code in itertools.chain(range(0x80, 0xD800), range(0xE000, 0x10000), range(0x10000, 0x110000, 0x1000)):
        data = chr(code).encode()
        for length in (0, 1):
            following.setdefault(tuple(data[:length]), set()).add(data[length])
    state = after(compiler.compile(spec).result(), begin)
    for path, expected in following.items():
        offered = tokens_in(state.mask_after(path))
        assert (offered if path else offered & set(range(128, 256))) == expected
        assert {byte for byte in range(128, 256) if state.is_legal((*path, byte))} == expected
        assert not (path and state.is_legal((*path, EOS_IDS[0])))
    for byte in "🐎".encode():
        assert (ord("a") in allowed(state)) == (byte == 0xF0)
        state.advance(byte)
    assert ord("a") in allowed(state)


@pytest.mark.parametrize("text", [r'"a\ud800"', r'"a\u0000b"'])
def test_a_schema_may_name_any_character(compiler, text):
    spec = spec_of(json=f'{{"const": {text}}}')
    (reply,) = set(random_replies(compiler.compile(spec).result()))
    assert json.loads(reply) == json.loads(text)
    compiler.check(spec, reply).result()


class TimedMatcher:
    """Stands in for the clock too. Each mask takes `seconds_for(number of the mask, tokens held)`."""

    def __init__(self, matcher, seconds_for):
        self.matcher, self.seconds_for, self.now, self.held, self.counter = (
            matcher,
            seconds_for,
            0,
            [],
            itertools.count(),
        )

    def fill_next_token_bitmask(self, mask):
        self.now += self.seconds_for(next(self.counter), bytes(self.held))
        self.matcher.fill_next_token_bitmask(mask)

    def accept_token(self, token):
        self.held.append(token)
        return self.matcher.accept_token(token)

    def rollback(self, count):
        del self.held[-count:]
        self.matcher.rollback(count)


@pytest.mark.parametrize("draft", [NO_DRAFT, Draft([*b"aab"], [ROOT, 0, ROOT])], ids=["plain", "drafted"])
@pytest.mark.parametrize(
    ("seconds_for", "fails_at"),
    [
        (lambda number, held: 60 * (number % 7 == 0), None),
        (lambda number, held: 60 * (b"b" in held), None),
        (lambda number, held: 60 * (b"b" in held or number % 7 == 0), None),
        (lambda number, held: 0.3 * (len(held) % 10 == 0), None),
        (lambda number, held: 0.2 * (len(held) >= 10), 12),
    ],
    ids=["pauses", "slow draft tokens", "both", "a slow position now and then", "slow from the tenth token"],
)
def test_only_the_replys_own_tokens_make_a_grammar_too_slow(compiler, monkeypatch, draft, seconds_for, fails_at):
    state = compiler.compile(spec_of(regex="[ab]*")).result().start()
    matcher = state._matcher = TimedMatcher(state._matcher, seconds_for)
    monkeypatch.setattr("outrider.grammar.state.time", SimpleNamespace(thread_time=lambda: matcher.now))
    too_slow = []
    for _ in range(40):
        state.masks(draft)
        state.advance(ord("a"))
        too_slow.append(state.is_too_slow)
    assert next(itertools.compress(itertools.count(), too_slow), None) == fails_at

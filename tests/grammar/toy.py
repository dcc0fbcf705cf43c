"""A small vocabulary with every awkward kind of token, and ways to drive a grammar with it."""

import random

import numpy as np

from outrider.grammar.loader import Grammar
from outrider.grammar.spec import make_spec
from outrider.grammar.state import GrammarState
from outrider.protocol.draft import NO_DRAFT
from outrider.protocol.grammar_spec import GrammarSpec
from outrider.structured_outputs import StructuredOutputsParams
from outrider.text.reasoning import Reasoning
from outrider.text.vocabulary import Vocabulary

_WORDS = ['":', '",', '{"', '"}', ' "', ", ", "  ", "true", "null", "ab", "12", "é", "</", "think", '>{"', " t", " -1"]
_CONTROLS = ["<eos>", "<end>", "<role>", "<think>", "</think>", "<call>", "</call>"]
_PIECES = [bytes([byte]) for byte in range(256)] + [text.encode() for text in _WORDS + _CONTROLS]

ID = {piece.decode(errors="replace"): token for token, piece in enumerate(_PIECES)}
VOCABULARY = Vocabulary([*_PIECES, *[b""] * 20], frozenset(ID[text] for text in _CONTROLS))
PADDING = set(range(len(_PIECES), 320))
EOS_IDS = (ID["<eos>"], ID["<end>"])
_CLOSERS = {*EOS_IDS, *b'"]},'}


def spec_of(reasoning: Reasoning = "none", **constraint: object) -> GrammarSpec:
    return make_spec(StructuredOutputsParams(**constraint), reasoning)


def tokens_in(mask: np.ndarray) -> set[int]:
    words = mask.tolist()
    return {token for token in range(32 * len(words)) if words[token // 32] >> token % 32 & 1}


def allowed(state: GrammarState) -> set[int]:
    return tokens_in(state.masks(NO_DRAFT)[0])


def after(grammar: Grammar, *parts: str | int) -> GrammarState:
    """Commits each string byte by byte, and each int as that token."""
    state = grammar.start()
    for part in parts:
        for token in part.encode() if isinstance(part, str) else [part]:
            state.advance(token)
    return state


def matches(grammar: Grammar, text: str) -> bool:
    return grammar.start().is_legal((*text.encode(), EOS_IDS[0]))


def random_replies(grammar: Grammar, count: int = 30) -> list[str]:
    """The replies that ended within 500 tokens, of `count` random walks through the masks."""
    rng = random.Random(0)
    replies = []
    for _ in range(count):
        state, text = grammar.start(), b""
        for _ in range(500):
            options = allowed(state)
            preferred = options & _CLOSERS if rng.random() < 0.3 else {token for token in options if token < 128}
            token = rng.choice(sorted(preferred if preferred and rng.random() < 0.9 else options))
            state.advance(token)
            if token in EOS_IDS:
                replies.append(text.decode(errors="replace"))
                break
            text += VOCABULARY.pieces[token]
    assert replies
    return replies

"""Reply text: token bytes, split characters and stop strings."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from outrider.chat.reader import ReplyReader, ReplySyntax
from outrider.outputs import Delta
from outrider.text.detokenizer import IncrementalDetokenizer
from outrider.text.vocabulary import Vocabulary
from tests.support.tiny import make_tokenizer


def feed(pieces, stops=(), include_stop=False, reasoning="none"):
    pieces, text, chunks, stop = list(pieces), IncrementalDetokenizer(list(stops), include_stop, reasoning), [], None
    for count, piece in enumerate(pieces, 1):
        stop = text.add(piece, may_stop=True, is_last=count == len(pieces))
        chunks.append(text.take())
        if stop:
            break
    text.flush()
    return [*chunks, text.take()], stop


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([b"a", b"b", b"ab", "é".encode(), "🐎".encode(), b"\xc3", b"\xa9", b"\xf0\x9f"])),
    st.lists(st.text("abé🐎\ufffd", min_size=1, max_size=4), max_size=5),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_however_it_is_cut(pieces, stops, include_stop):
    pieces = [*pieces, b"."]  # so that no character is left unfinished
    data = b"".join(pieces)
    whole = data.decode(errors="replace")
    expected, expected_stop = whole, None
    for end in range(len(whole) + 1):
        if found := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected_stop = max(found, key=len)
            expected = whole[: end if include_stop else end - len(expected_stop)]
            break
    for cut in (pieces, [data], [bytes([byte]) for byte in data]):
        chunks, stop = feed(cut, stops, include_stop)
        assert ("".join(chunks), stop) == (expected, expected_stop)


def read(reasoning, chunks):
    reader = ReplyReader(ReplySyntax(reasoning, None, (), frozenset(), answer_is_constrained=False))
    deltas = [*(reader.read(Delta(0, chunk)) for chunk in chunks), reader.read(Delta(0, finish_reason="stop"))]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas)


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(
    st.sampled_from(["open", "optional"]),
    st.lists(st.sampled_from(["<think>", "</think>", "</thi", "<th", "\n", " ", "a", "é"])).map("".join),
    st.lists(st.sampled_from(["\n", "\n\n", "a", "é", "<", ">", "think", "</think>", ">a", "\na"]), max_size=3),
    st.booleans(),
    st.integers(2, 9),
)
def test_a_chat_stops_only_within_the_answer_that_the_reader_gives(reasoning, whole, stops, include_stop, size):
    thought, answer = read(reasoning, [whole])
    kept, expected_stop = feed([answer.encode()], stops, include_stop)
    data = whole.encode()
    for length in (1, size, 1000):
        pieces = [data[start : start + length] for start in range(0, len(data), length)]
        chunks, stop = feed(pieces, stops, include_stop, reasoning)
        assert (read(reasoning, chunks), stop) == ((thought, "".join(kept)), expected_stop)


def test_no_part_of_a_split_stop_is_sent_and_a_near_match_is_released():
    assert feed([b"a<", b"/", b"s>b"], ["</s>"])[0] == ["a", "", "", ""]
    assert feed([b"a<", b"/", b"p>"], ["</s>"])[0] == ["a", "", "</p>", ""]
    assert feed([b"a<", b"/"], ["</s>"])[0] == ["a", "", "</"]


def test_split_characters_and_runs_of_replacement_characters_keep_arriving():
    data = "🐎漢".encode() + "\ufffd".encode() * 50 + b"\xff" * 50
    chunks, _ = feed(bytes([byte]) for byte in data)
    assert "".join(chunks) == data.decode(errors="replace")
    assert all(any(chunks[start : start + 4]) for start in range(len(data) - 4))


@pytest.mark.parametrize("text", ["the quick fox", " 🐎 漢字\n\ttab\x00é", "<|im_start|>x"])
def test_byte_level_pieces_spell_the_text(text):
    tokenizer = make_tokenizer().backend_tokenizer
    vocabulary = Vocabulary.from_tokenizer(tokenizer, 320)
    assert b"".join(vocabulary.pieces[token] for token in tokenizer.encode(text).ids) == text.encode()
    assert (vocabulary.special_ids, vocabulary.pieces[319]) == ({0, 1}, b"")


def test_sentencepiece_pieces_keep_their_spaces_and_bytes():
    tokenizer = Tokenizer(models.BPE({"▁go": 0, "ing": 1, "<0xC3>": 2, "<0xA9>": 3, "▁▁": 4}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    pieces, tokens = Vocabulary.from_tokenizer(tokenizer, 5).pieces, [1, 0, 1, 4, 2, 3]
    assert b"".join(pieces[token] for token in tokens).decode() == tokenizer.decode(tokens) == "ing going  é"

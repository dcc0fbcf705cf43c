"""Logprobs in the shapes of OpenAI's two endpoints, and in vLLM's."""

import codecs
from collections.abc import Collection, Sequence

from tokenizers import Encoding

from outrider.outputs import Logprob, TokenLogprobs
from outrider.server.errors import Json

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _value(entry: Logprob) -> float:
    return max(entry.logprob, _FLOOR)


def _spelling(piece: bytes) -> str:
    """Parts of characters are spelled as OpenAI does, which keeps them distinct as keys."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(tokens: list[int], logprobs: list[TokenLogprobs], num_top: int, pieces: list[bytes]) -> Json:
    def describe(token: int, entry: Logprob) -> Json:
        return {"token": _spelling(pieces[token]), "logprob": _value(entry), "bytes": list(pieces[token])}

    content = []
    for token, entries in zip(tokens, logprobs, strict=True):
        top = sorted(entries.items(), key=lambda item: item[1].rank)[:num_top]
        content.append(describe(token, entries[token]) | {"top_logprobs": [describe(*item) for item in top]})
    return {"content": content, "refusal": None}


LocatedToken = tuple[int, bytes]  # where a token starts in a choice's text, and its bytes there


class CompletionLogprobs:
    """For one choice. It keeps the text offset from one chunk to the next."""

    def __init__(self, pieces: list[bytes], skipped: Collection[int]) -> None:
        """The `skipped` tokens of a reply are left out of its text."""
        self._pieces = pieces
        self._skipped = skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def locate_prompt(self, text: str, tokens: list[int], encoding: Encoding | None) -> list[LocatedToken]:
        """`encoding` is None if the text was decoded from the tokens."""
        if encoding is None:
            first, *rest = (self._pieces[token] for token in tokens)
            located = list(map(self._advance, [_as_written(first, text, 0), *rest]))
        else:
            located, end = [], 0
            for token, sequence, span in zip(tokens, encoding.sequence_ids, encoding.offsets, strict=True):
                if sequence is None:  # the tokenizer added it, as it does a BOS
                    located.append((end, b""))
                    continue
                start = min(span[0], end)  # some tokenizers leave a token's leading space out of its span
                located.append((start, _as_written(self._pieces[token], text, start)))
                end = max(end, span[1])
        self._decoder.reset()
        self._offset = len(text)
        return located

    def locate_reply(self, tokens: list[int]) -> list[LocatedToken]:
        return [self._advance(self._pieces[token], token not in self._skipped) for token in tokens]

    def format(self, tokens: list[int], logprobs: Sequence[TokenLogprobs | None], located: list[LocatedToken]) -> Json:
        fields: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entries, (offset, piece) in zip(tokens, logprobs, located, strict=True):
            top = {_spelling(piece): _value(entries[token])} if entries else {}
            for other, entry in (entries or {}).items():
                if other != token:  # two tokens can have one spelling, as a letter and its byte do
                    top.setdefault(_spelling(self._pieces[other]), _value(entry))
            fields["tokens"].append(_spelling(piece))
            fields["token_logprobs"].append(entries and _value(entries[token]))
            fields["top_logprobs"].append(top or None)
            fields["text_offset"].append(offset)
        return fields

    def _advance(self, piece: bytes, is_in_text: bool = True) -> LocatedToken:
        start = self._offset
        self._offset += len(self._decoder.decode(piece)) if is_in_text else 0
        return start, piece


def _as_written(piece: bytes, text: str, start: int) -> bytes:
    """Without the space that SentencePiece puts before a text."""
    return piece if text.startswith(" ", start) else piece.removeprefix(b" ")


def prompt_logprobs(logprobs: list[TokenLogprobs | None] | None) -> list[Json | None]:
    return [
        {str(token): vars(entry) | {"logprob": _value(entry)} for token, entry in entries.items()} if entries else None
        for entries in logprobs or ()
    ]

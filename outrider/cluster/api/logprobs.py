"""Logprobs in the shapes of OpenAI's two endpoints, and in vLLM's."""

import codecs
from collections.abc import Sequence

from outrider.cluster.api.errors import Json
from outrider.outputs import Logprob, TokenLogprobs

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


class CompletionLogprobs:
    """For one choice. It keeps the text offset from one chunk to the next."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def shape(self, tokens: list[int], logprobs: Sequence[TokenLogprobs | None]) -> Json:
        shaped: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entries in zip(tokens, logprobs, strict=True):
            shaped["tokens"].append(_spelling(self._pieces[token]))
            shaped["token_logprobs"].append(entries and _value(entries[token]))
            shaped["top_logprobs"].append(
                {_spelling(self._pieces[id_]): _value(entry) for id_, entry in entries.items()} if entries else None
            )
            shaped["text_offset"].append(self._offset)
            self._offset += len(self._decoder.decode(self._pieces[token]))
        return shaped


def prompt_logprobs(logprobs: list[TokenLogprobs | None] | None) -> list[Json | None]:
    return [
        {str(token): vars(entry) | {"logprob": _value(entry)} for token, entry in entries.items()} if entries else None
        for entries in logprobs or ()
    ]

"""Keeps a caller's text from becoming the tokens that delimit a chat's turns.

The chat is rendered a second time, with every character that could start a control token escaped. The control tokens
in that rendering are the template's own, however it trims, splits or joins the caller's text.
"""

import hashlib
import json
import re
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from outrider.validation import check_encodable

_BRACKETS = "<["


class Escaper:
    """Writes characters as digits, which `tojson`, `string`, `trim` and `upper` all leave alone."""

    def __init__(self, starts: str, characters: list[str], inputs: str) -> None:
        self._mark, digest = "", hashlib.blake2b(inputs.encode()).digest()
        while self._mark in inputs:
            digest = hashlib.blake2b(digest).digest()
            self._mark = str(int.from_bytes(digest))[-10:]
        self._codes = {character: f"{self._mark}{index:03}" for index, character in enumerate(characters)}
        self._start = re.compile(starts)

    def escape(self, value: Any) -> Any:
        """Every string in it, keys included."""
        if isinstance(value, str):
            return self._start.sub(lambda match: self._codes[match[0]], value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        for character, code in self._codes.items():
            text = text.replace(code, character)
        return text


class ControlTokens:
    def __init__(self, tokenizer_json: str, id_of_token: dict[str, int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._id_of_token = id_of_token
        self._ids = frozenset(id_of_token.values())
        longest_first = sorted(id_of_token, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._characters = sorted({token[0] for token in id_of_token})
        # Other characters are escaped only before a whole token, or roles and keys would be too.
        starts = {
            re.escape(token[0]) + ("" if token[0] in _BRACKETS else f"(?={re.escape(token[1:])})")
            for token in id_of_token
        }
        self._starts = "|".join(sorted(starts)) or "(?!)"
        self._secret = f"<{secrets.token_hex(16)}"

    def without_forged(self, tokens: list[int], inputs: str, render: Callable[[Escaper], str]) -> list[int]:
        """A chat's `tokens` as they are, unless they hold a control token that its template did not write."""
        escaper = Escaper(self._starts, self._characters, inputs)
        escaped = render(escaper)
        written = Counter(self._id_of_token[token] for token in self._pattern.findall(escaped))
        if Counter(filter(self._ids.__contains__, tokens)) <= written:
            return tokens
        text = escaper.restore(self._pattern.sub(lambda match: self._alias(match[0]), escaped))
        check_encodable("the prompt", [text])
        return self._aliased_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _alias(self, token: str) -> str:
        return f"{self._secret}{self._id_of_token[token]}>" if token in self._id_of_token else token

    @cached_property
    def _aliased_tokenizer(self) -> Tokenizer:
        """Knows control tokens only by their aliases. Encoding a chat in pieces would add SentencePiece's spaces."""
        file = json.loads(self._tokenizer_json) | {"post_processor": None}
        for token in file["added_tokens"]:
            if token["content"] in self._id_of_token:
                token |= {"content": self._alias(token["content"]), "normalized": False, "single_word": False}
        # The model itself may know them too, and make them from plain text.
        model = file["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {self._alias(token): id_ for token, id_ in model["vocab"].items()}
        else:
            model["vocab"] = [(self._alias(token), score) for token, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = self._alias(model["unk_token"])
        if "merges" in model:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [pair for pair in pairs if self._id_of_token.keys().isdisjoint((*pair, "".join(pair)))]
        return Tokenizer.from_str(json.dumps(file))

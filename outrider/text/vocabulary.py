"""The bytes that each token stands for: the one source of reply text and of grammar masks."""

import json
import re
from dataclasses import dataclass

from tokenizers import Tokenizer

from outrider.model_info import ModelInfo

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    pieces: list[bytes]  # one for each logit; empty for a padding id
    special_ids: frozenset[int]  # control tokens, left out of text by default

    @classmethod
    def from_model_info(cls, model_info: ModelInfo) -> "Vocabulary":
        return cls.from_tokenizer(Tokenizer.from_str(model_info.tokenizer_json), model_info.vocab_size)

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, vocab_size: int) -> "Vocabulary":
        token_of_id = {id_: token for token, id_ in tokenizer.get_vocab().items() if id_ < vocab_size}
        steps = _decoder_steps(tokenizer)
        pieces = [b""] * vocab_size
        if "ByteLevel" in steps:
            byte_of_letter = _byte_level_alphabet()
            for id_, token in token_of_id.items():
                pieces[id_] = b"".join(byte_of_letter.get(letter) or letter.encode() for letter in token)
        else:
            for id_, token in token_of_id.items():
                byte = _BYTE_TOKEN.fullmatch(token) if "ByteFallback" in steps else None
                pieces[id_] = bytes.fromhex(byte[1]) if byte else _text_mid_sequence(tokenizer, token).encode()
        added = {id_: token for id_, token in tokenizer.get_added_tokens_decoder().items() if id_ < vocab_size}
        for id_, token in added.items():
            if token.special or "ByteLevel" in steps:
                pieces[id_] = token.content.encode()
        return cls(pieces, frozenset(id_ for id_, token in added.items() if token.special))

    def text_of(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")


def _decoder_steps(tokenizer: Tokenizer) -> set[str]:
    if tokenizer.decoder is None:
        return set()
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def _text_mid_sequence(tokenizer: Tokenizer, token: str) -> str:
    """Decoders drop the leading space of a text's first token, so put a letter before it."""
    if tokenizer.decoder is None:
        return " " + token
    return tokenizer.decoder.decode(["a", token])[1:]


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes printable bytes as themselves and the others as letters from U+0100 up."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    shifted = {chr(0x100 + rank): bytes([byte]) for rank, byte in enumerate(others)}
    return {chr(byte): bytes([byte]) for byte in printable} | shifted

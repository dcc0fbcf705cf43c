"""Compiled grammars, and their form on the wire.

xgrammar is imported on first use: that takes seconds, which the thread that runs the steps cannot spare.
"""

import threading
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from cachetools import LRUCache, cached

from outrider.sched.grammar.state import GrammarState, pack_mask
from outrider.sched.vocabulary import Vocabulary

if TYPE_CHECKING:
    import xgrammar

# UTF-8 never holds this byte. With it in front, a control token matches no string, pattern or literal,
# yet free text lets the byte pass and so still sees the token's text as a trigger or an end marker.
_CONTROL_PREFIX = b"\xff"


@dataclass(frozen=True, eq=False, repr=False)
class Grammar:
    serialized: bytes
    compiled: "xgrammar.CompiledGrammar"
    admitted: np.ndarray  # the mask of ordinary tokens, EOS and the control tokens that the grammar names
    eos_token_ids: tuple[int, ...]

    @cached_property
    def num_bytes(self) -> int:
        return len(self.serialized) + self.compiled.memory_size_bytes

    def start(self) -> GrammarState:
        import xgrammar

        return GrammarState(xgrammar.GrammarMatcher(self.compiled), self.admitted, self.eos_token_ids)


def grammar_cache(max_bytes: int) -> LRUCache:
    return LRUCache(max_bytes, getsizeof=lambda grammar: grammar.num_bytes)


def serialize(compiled: "xgrammar.CompiledGrammar", markers: set[int]) -> bytes:
    return msgspec.msgpack.encode((sorted(markers), zlib.compress(compiled.serialize_json().encode(), level=1)))


class GrammarLoader:
    """Thread-safe. The slow parts of loading release the GIL."""

    def __init__(self, vocabulary: Vocabulary, eos_token_ids: tuple[int, ...], cache_bytes: int = 64 << 20) -> None:
        self._vocabulary = vocabulary
        self._eos_token_ids = eos_token_ids
        self._load = cached(grammar_cache(cache_bytes), lock=threading.Lock())(self._deserialize)

    def load(self, serialized: bytes) -> Grammar:
        return self._load(serialized)

    @cached_property
    def tokenizer_info(self) -> "xgrammar.TokenizerInfo":
        import xgrammar

        pieces = list(self._vocabulary.pieces)
        for token in self._vocabulary.special_ids | set(self._eos_token_ids):
            pieces[token] = _CONTROL_PREFIX + pieces[token]
        return xgrammar.TokenizerInfo(pieces, vocab_size=len(pieces), stop_token_ids=list(self._eos_token_ids))

    @cached_property
    def _is_ordinary(self) -> np.ndarray:
        is_ordinary = np.array([bool(piece) for piece in self._vocabulary.pieces])
        is_ordinary[list(self._vocabulary.special_ids)] = False
        return is_ordinary

    def _deserialize(self, serialized: bytes) -> Grammar:
        import xgrammar

        markers, packed = msgspec.msgpack.decode(serialized, type=tuple[list[int], bytes])
        compiled = xgrammar.CompiledGrammar.deserialize_json(zlib.decompress(packed).decode(), self.tokenizer_info)
        is_admitted = self._is_ordinary.copy()
        is_admitted[[*markers, *self._eos_token_ids]] = True
        return Grammar(serialized, compiled, pack_mask(is_admitted), self._eos_token_ids)

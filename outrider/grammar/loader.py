"""Compiled grammars, and their form on the wire.

The wire form is the rewritten grammar, which a worker has shown to compile within the limits. Compiling it again
is quicker than loading xgrammar's serialized tables, whose size grows with the square of the number of rules.

xgrammar is imported when `compiler` is first read. That can take seconds, so never on the thread that runs the steps.
"""

import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from cachetools import LRUCache, cached

from outrider.grammar.state import GrammarState
from outrider.grammar.utf8 import Utf8Tokens, pack_mask
from outrider.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    import xgrammar

# UTF-8 never holds this byte. With it in front, a control token matches no string, pattern or literal,
# yet free text lets the byte pass and so still sees the token's text as a trigger or an end marker.
_CONTROL_PREFIX = b"\xff"
_RULE_CACHE_BYTES = 96 << 20


class _WireForm(msgspec.Struct, array_like=True):
    packed: bytes  # compressed EBNF
    markers: list[int]
    num_compiled_bytes: int
    cache_salt: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Grammar:
    serialized: bytes
    compiled: "xgrammar.CompiledGrammar"
    admitted: np.ndarray  # the mask of ordinary tokens, EOS and the control tokens that the grammar names
    utf8: Utf8Tokens
    eos_token_ids: tuple[int, ...]
    num_bytes: int

    def start(self) -> GrammarState:
        import xgrammar

        return GrammarState(xgrammar.GrammarMatcher(self.compiled), self.admitted, self.utf8, self.eos_token_ids)


def grammar_cache(max_bytes: int) -> LRUCache:
    return LRUCache(max_bytes, getsizeof=lambda grammar: grammar.num_bytes)


def serialize(source: str, markers: set[int], num_compiled_bytes: int, cache_salt: str | None) -> bytes:
    packed = zlib.compress(source.encode(), level=1)
    return msgspec.msgpack.encode(_WireForm(packed, sorted(markers), num_compiled_bytes, cache_salt))


class GrammarLoader:
    """Thread-safe. The slow parts of loading release the GIL.

    With `is_lazy`, loading is quick and the table for each position in a grammar is built by the first mask there.
    """

    def __init__(
        self, vocabulary: Vocabulary, eos_token_ids: tuple[int, ...], cache_bytes: int = 64 << 20, is_lazy: bool = True
    ) -> None:
        self._vocabulary = vocabulary
        self._eos_token_ids = eos_token_ids
        self._is_lazy = is_lazy
        cache = cached(grammar_cache(cache_bytes), lock=threading.Lock())
        self.load: Callable[[bytes], Grammar] = cache(self._deserialize)

    def compile(self, source: str, cache_salt: str | None) -> "xgrammar.CompiledGrammar":
        """A compiler caches grammars and single rules by their text alone, so a salted grammar gets a new one."""
        return (self.compiler if cache_salt is None else self._new_compiler()).compile_grammar(source)

    @cached_property
    def compiler(self) -> "xgrammar.GrammarCompiler":
        return self._new_compiler()

    def _new_compiler(self) -> "xgrammar.GrammarCompiler":
        import xgrammar

        return xgrammar.GrammarCompiler(
            self._tokenizer,
            max_threads=1,
            cache_limit_bytes=_RULE_CACHE_BYTES,
            enable_dynamic_compilation=self._is_lazy,
        )

    @cached_property
    def _tokenizer(self) -> "xgrammar.TokenizerInfo":
        import xgrammar

        pieces = list(self._vocabulary.pieces)
        for token in self._vocabulary.special_ids | set(self._eos_token_ids):
            pieces[token] = _CONTROL_PREFIX + pieces[token]
        return xgrammar.TokenizerInfo(pieces, vocab_size=len(pieces), stop_token_ids=list(self._eos_token_ids))

    @cached_property
    def _utf8(self) -> Utf8Tokens:
        return Utf8Tokens(self._vocabulary.pieces)

    @cached_property
    def _is_ordinary(self) -> np.ndarray:
        is_ordinary = np.array([bool(piece) for piece in self._vocabulary.pieces])
        is_ordinary[list(self._vocabulary.special_ids)] = False
        return is_ordinary

    def _deserialize(self, serialized: bytes) -> Grammar:
        wire = msgspec.msgpack.decode(serialized, type=_WireForm)
        compiled = self.compile(zlib.decompress(wire.packed).decode(), wire.cache_salt)
        is_admitted = self._is_ordinary.copy()
        is_admitted[[*wire.markers, *self._eos_token_ids]] = True
        admitted = pack_mask(is_admitted)
        num_bytes = len(serialized) + wire.num_compiled_bytes + admitted.nbytes
        return Grammar(serialized, compiled, admitted, self._utf8, self._eos_token_ids, num_bytes)

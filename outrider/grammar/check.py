"""The check of a finished reply. Patterns can take for ever, so only worker processes run it."""

import json
from functools import lru_cache

import xgrammar

from outrider.errors import InvalidReplyError
from outrider.grammar.build import build_for_check
from outrider.grammar.json_schema.schema import Document
from outrider.protocol.grammar_spec import GrammarSpec
from outrider.text.vocabulary import Vocabulary

_NUM_CACHED = 32


class Checker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Matching text needs no masks, so the vocabulary is a token or two and compiling is quick.
        tokenizer = xgrammar.TokenizerInfo([b"a", b"end"], stop_token_ids=[1])
        self._compiler = xgrammar.GrammarCompiler(tokenizer, max_threads=1, cache_enabled=False)
        self._compiled = lru_cache(_NUM_CACHED)(self._compile)
        self._document = lru_cache(_NUM_CACHED)(lambda spec: Document(json.loads(spec.source)))

    def check(self, spec: GrammarSpec, text: str) -> None:
        has_reasoning, text = spec.starts_with_reasoning(text), spec.answer_in(text)
        if spec.kind == "json":
            _check_json(self._document(spec), text)
            return
        compiled, documents = self._compiled(spec, has_reasoning)
        matcher = xgrammar.GrammarMatcher(compiled)
        if not (matcher.accept_string(text.encode()) and matcher.is_completed()):
            raise InvalidReplyError(f'the reply is not a complete match of its "{spec.kind}"')
        for name, part in matcher.get_captures() if documents else []:
            _check_json(documents[int(name)], part.decode())

    def _compile(self, spec: GrammarSpec, after_reasoning: bool) -> tuple[xgrammar.CompiledGrammar, list[Document]]:
        built = build_for_check(spec, self._vocabulary, after_reasoning)
        return self._compiler.compile_grammar(built.grammar), built.documents


def _check_json(document: Document, text: str) -> None:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidReplyError(f"the reply is not complete JSON: {error}") from None
    if fault := document.fault_in(value):
        raise InvalidReplyError(f"the reply does not meet its JSON schema: {fault}")

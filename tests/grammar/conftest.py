from collections.abc import Iterator

import pytest

from outrider.grammar.compiler import GrammarCompiler
from tests.grammar.toy import EOS_IDS, VOCABULARY


@pytest.fixture(scope="session")
def compiler() -> Iterator[GrammarCompiler]:
    compiler = GrammarCompiler(VOCABULARY, EOS_IDS)
    yield compiler
    compiler.close()

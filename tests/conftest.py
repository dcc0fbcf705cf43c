import functools
import json
import os
from unittest import mock

import pytest
from hypothesis import Phase, settings

# A Ray that starts by itself would have none of the settings that keep it on this machine.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ.pop("RAY_ADDRESS", None)
# Triton reads this when it is first imported, which other packages do too. Set it to 0 to test on a card.
os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny random checkpoint. It takes the arguments of `save_model`."""
    from tests.support.tiny import save_model

    @functools.cache
    def build(family, options):
        return save_model(tmp_path_factory.mktemp(family), family, **json.loads(options))

    return lambda family="llama", **options: build(family, json.dumps(options, sort_keys=True))


@pytest.fixture(scope="module")
def shared_compiler():
    """A module's local engines share their grammar workers, which take seconds to start. Gives their factory."""
    from outrider.sched.grammar.compiler import GrammarCompiler

    compilers = {}

    def compiler_for(vocabulary, eos_ids):
        key = (tuple(vocabulary.pieces), eos_ids)
        if key not in compilers:
            compilers[key] = GrammarCompiler(vocabulary, eos_ids)
        return mock.Mock(wraps=compilers[key], close=lambda: None)

    with mock.patch("outrider.sched.constraints.GrammarCompiler", compiler_for):
        yield compiler_for
    for compiler in compilers.values():
        compiler.close()

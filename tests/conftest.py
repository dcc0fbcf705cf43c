import functools
import gc
import json
import os
import sys
from unittest import mock

import pytest
from hypothesis import Phase, settings

# A Ray that starts by itself would have none of the settings that keep it on this machine.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ.pop("RAY_ADDRESS", None)
# Triton reads this when it is first imported, which other packages do too. Set it to 0 to test on a card.
os.environ.setdefault("TRITON_INTERPRET", "1")
# On tiny models, torch's threads would only spin against the other test process.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")

# These take up to minutes, so they start first and the short files even out the processes at the end.
_LONG_FILES = ("tests/cluster/", "tests/deploy/test_entry", "tests/executor/test_engine", "tests/batch/test_ray_jobs")
_LONG_FILES += ("tests/e2e/test_every_pair", "tests/e2e/test_defaults", "tests/e2e/test_soak", "tests/examples/")
_LONG_FILES += ("tests/devices/qaic/test_qaic_with", "tests/devices/cuda/")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


def pytest_unconfigure():
    gc.unfreeze()  # or else extension modules report leaks at exit


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(_LONG_FILES))


def pytest_runtest_setup():
    _freeze_heap(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _freeze_heap(_num_modules):
    """After any import. Closing an engine collects garbage, and a walk over all modules outlasts most tests."""
    gc.collect()
    gc.freeze()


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
    from outrider.grammar.compiler import GrammarCompiler

    compilers = {}

    def compiler_for(vocabulary, eos_ids):
        key = (tuple(vocabulary.pieces), eos_ids)
        if key not in compilers:
            compilers[key] = GrammarCompiler(vocabulary, eos_ids)
        return mock.Mock(wraps=compilers[key], close=lambda: None)

    with mock.patch("outrider.sched.grammar_jobs.GrammarCompiler", compiler_for):
        yield compiler_for
    for compiler in compilers.values():
        compiler.close()

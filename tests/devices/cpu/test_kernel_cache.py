"""A kernel gives the right answer whatever state its cache is in."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numba
import pytest

from outrider import kernel_cache


def triple(value):
    return 3 * value


def start_jit():
    kernel = kernel_cache.cached_jit(triple)
    return kernel(14), bool(kernel.stats.cache_hits)


def start_cfunc():
    kernel = kernel_cache.cached_cfunc(triple, numba.int64(numba.int64))
    return kernel.ctypes(14), bool(kernel.cache_hits)


COMPILED, LOADED = (42, False), (42, True)
each_kind = pytest.mark.parametrize("start", [start_jit, start_cfunc])


def flip_a_bit(data):
    at = data.index(b"\x7fELF") + 70  # in the machine code, where unpickling notices nothing
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@contextmanager
def no_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    kernel_cache._warn_once.cache_clear()
    return tmp_path / "cache"


@each_kind
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-200], flip_a_bit])
def test_a_damaged_entry_is_made_again(start, damage, folder):
    assert [start(), start()] == [COMPILED, LOADED]
    [entry] = folder.rglob("*.nb?")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [start(), start()] == [COMPILED, LOADED]


@each_kind
def test_a_folder_that_cannot_be_made_is_done_without(start, folder, caplog):
    folder.touch()
    assert [start(), start()] == [COMPILED, COMPILED]
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


@each_kind
def test_a_full_folder_is_used_again_once_it_has_room(start, folder):
    with no_room():
        assert start() == COMPILED
    assert not [path for path in folder.rglob("*") if path.is_file()]
    assert [start(), start()] == [COMPILED, LOADED]


def test_a_folder_may_go_between_import_and_first_use(folder):
    kernel = kernel_cache.cached_jit(triple)
    shutil.rmtree(folder)
    folder.touch()
    assert kernel(14) == 42


def test_each_signature_has_its_own_entry():
    for num_hits in (0, 2):
        kernel = kernel_cache.cached_jit(triple)
        assert (kernel(14), kernel(0.5), len(kernel.stats.cache_hits)) == (42, 1.5, num_hits)


def test_an_entry_from_another_numba_is_not_loaded(monkeypatch):
    start_jit()
    monkeypatch.setattr(numba, "__version__", "0.1")
    assert start_jit() == COMPILED


_REPLY = """
import sys
from outrider import LLM, SamplingParams

with LLM(sys.argv[1], placement="local", num_threads=1) as llm:
    [output] = llm.generate("the fox", SamplingParams(seed=1, max_tokens=8), use_tqdm=False)
    print(output.outputs[0].token_ids)
"""


@pytest.mark.slow
def test_an_engine_gives_one_reply_with_a_new_a_damaged_and_no_cache(tiny_model, folder):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder)}
    environment["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator"  # or else Numba tries other folders

    def reply():
        return subprocess.check_output([sys.executable, "-c", _REPLY, tiny_model()], env=environment)

    expected = reply()
    for entry in (entries := list(folder.rglob("*.nb?"))):
        entry.write_bytes(b"")
    assert entries and reply() == expected
    shutil.rmtree(folder)
    folder.touch()
    assert reply() == expected

"""Triton's real compiler, which needs no card, over a cache in each kind of trouble."""

import errno
from pathlib import Path

import pytest
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import FileCacheManager

from outrider.devices.cuda.kernel_cache import use_checked_cache


def nothing(pointer):
    pass


@pytest.fixture
def build(tmp_path):
    """Gives a kernel's machine code, and whether that came from the cache."""

    def compile_():
        kernel = triton.compile(ASTSource(triton.JITFunction(nothing), {"pointer": "*fp32"}), GPUTarget("cuda", 80, 32))
        return kernel.asm["cubin"], hits.pop()

    hits = []
    with knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir = str(tmp_path / "cache")
        knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
        use_checked_cache()
        yield compile_


@pytest.mark.parametrize("pattern", ["*.cubin", "nothing.json", "__grp__*.json", "*.cubin.sha256"])
def test_a_damaged_entry_is_made_again(build, tmp_path, pattern):
    code, _ = build()
    [entry] = tmp_path.rglob(pattern)
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [build(), build()] == [(code, False), (code, True)]


def test_a_folder_that_cannot_be_made_is_done_without(build, tmp_path):
    (tmp_path / "cache").touch()
    assert build()[0].startswith(b"\x7fELF")


def test_a_folder_that_fills_up_is_done_without(build, tmp_path, monkeypatch):
    put = FileCacheManager.put

    def fill(manager, data, filename, binary=True):
        if Path(manager.cache_dir).is_relative_to(tmp_path) and filename.endswith(".cubin"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return put(manager, data, filename, binary)

    monkeypatch.setattr(FileCacheManager, "put", fill)
    assert build()[0].startswith(b"\x7fELF")

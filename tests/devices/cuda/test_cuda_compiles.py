"""Compiles every kernel for real cards. That needs a process in which Triton does not interpret."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"_matmul", "_normalize", "_activate", "store_kv", "attend", "merge", "walk", "log"}
KERNELS |= {"process", "top_of_chunks", "merge_chunks"}
# Shared memory for one program. sm_80's code also has to fit the 99 KB of sm_86 and sm_89.
SHARED_BYTES = {"sm_80": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}


@pytest.fixture(scope="module")
def report():
    command, root = [sys.executable, "-m", "tests.devices.cuda.compiling"], Path(__file__).parents[3]
    run = subprocess.run(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("card", SHARED_BYTES)
def test_every_kernel_compiles_once_and_fits(report, card):
    kernels = report[card]["kernels"]
    assert report[card]["num_recompiled"] == 0
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_BYTES[card]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        if kernel["name"] in ("_matmul", "attend"):
            # Hopper's instruction names its tile's width, which differs between attention's two matmuls.
            num_kinds = 2 if (card, kernel["name"]) == ("sm_90", "attend") else 1
            assert len(kernel["matrix_instructions"]) == num_kinds, kernel
            assert kernel["copies_ahead"] or card == "gfx942", kernel


def test_float32_is_never_tf32(report):
    kernels = report["float32"]["kernels"]
    assert kernels and not any(kernel["matrix_instructions"] for kernel in kernels)

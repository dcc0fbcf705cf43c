"""Runs the kernel tests with each instruction set that this CPU has besides its best."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from outrider.devices.cpu.kernels.isa import RUNNABLE


@pytest.mark.parametrize("isa", RUNNABLE[1:], ids=lambda isa: isa.name)
def test_variant(isa):
    forced = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in isa.needs),
        "EXPECTED_ISA": isa.name,
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_kernels.py"),
    ]
    result = subprocess.run(command, env=os.environ | forced, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

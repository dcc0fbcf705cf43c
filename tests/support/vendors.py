"""Switches on the stand-ins for Gaudi's and the AI100's software, in this process and in those that it starts."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch

STAND_INS = Path(__file__).with_name("stand_ins")
# Each Gaudi shape is warmed up, and the default ones would take most of a test's time.
FEW_BUCKETS = {"batch_buckets": [1], "row_buckets": [8], "context_buckets": [], "block_size": 16}

_PACKAGES = ("habana_frameworks", "QEfficient", "qaicrt")
_shelved = {}


def environment(folder):
    """For a process that has both stand-ins. Compiled programs and claims on devices go to `folder`."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(STAND_INS), os.environ.get("PYTHONPATH")))),
        "QEFF_HOME": str(folder / "programs"),
        "OUTRIDER_QAIC_LOCKS": str(folder / "locks"),
    }


@contextlib.contextmanager
def installed(folder, lazy=True):
    """Afterwards the packages are gone again, so that other tests see a machine without them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_INS)
        for name, value in (environment(folder) | {"PT_HPU_LAZY_MODE": str(int(lazy))}).items():
            patch.setenv(name, value)
        sys.modules.update(_shelved)  # and not imported anew, since they register things with torch
        if bridge := _shelved.get("habana_frameworks.torch"):
            torch.Tensor.to = bridge.to
        try:
            yield
        finally:
            if "to" in vars(torch.Tensor):
                del torch.Tensor.to
            for name in [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]:
                _shelved[name] = sys.modules.pop(name)

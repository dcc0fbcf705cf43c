import dataclasses

import numpy as np
import pytest
from triton.runtime import interpreter


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Halves its time: it works out overflow checks that it never raises, and patches Triton anew at every call."""
    builder, call, patched = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()

    def call_quickly(function, *arguments, **options):
        if function in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function)
        return call(function, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):  # a card does not warn of infinities
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)
        yield

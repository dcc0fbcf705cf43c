"""Runs the conformance suite from a family's test folder:

subject, test_conformance = conformance("cuda")
"""

import pytest

from outrider.conformance.subject import NotApplicableError, Subject
from outrider.conformance.suite import CHECKS

QUICK = [name for name in CHECKS if name != "real_sizes"]


def conformance(device, names=QUICK, dtypes=("float32",), inapplicable=(), **options):
    """A fixture, to be named `subject`, and a test for each check. `options` go to every `LLM`.

    No check is skipped: just those in `inapplicable` must say that they have nothing to try.
    """

    @pytest.fixture(scope="module", params=dtypes)
    def subject(request, tmp_path_factory):
        with Subject(device, request.param, tmp_path_factory.mktemp(device), **options) as subject:
            yield subject

    @pytest.mark.parametrize("name", names)
    def test_conformance(subject, name):
        if name in inapplicable:
            with pytest.raises(NotApplicableError):
                CHECKS[name](subject)
        else:
            CHECKS[name](subject)

    return subject, test_conformance

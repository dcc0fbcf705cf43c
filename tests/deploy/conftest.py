import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def _needs_helm():
    if not shutil.which("helm"):
        pytest.skip("helm is not on PATH, so the chart cannot be rendered")

import pytest

from tests.support import vendors


@pytest.fixture(scope="module", autouse=True)
def _stand_ins(tmp_path_factory):
    with vendors.installed(tmp_path_factory.mktemp("hpu")):
        yield


@pytest.fixture
def card():
    from habana_frameworks.torch import card

    card.forget()
    return card

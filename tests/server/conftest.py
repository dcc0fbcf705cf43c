import httpx2
import openai
import pytest

from outrider import LLM
from tests.server.support import ENGINE, ENGINE_FLAGS, MODEL_OPTIONS, running_server


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model(**MODEL_OPTIONS)


@pytest.fixture(scope="session")
def llm(model):
    with LLM(model, **ENGINE) as llm:
        yield llm


@pytest.fixture(scope="session")
def server_log(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "log"


@pytest.fixture(scope="session")
def url(model, server_log):
    with running_server(server_log, model, *ENGINE_FLAGS) as (_, url):
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def http(url):
    with httpx2.Client(base_url=url, timeout=120) as http:
        yield http

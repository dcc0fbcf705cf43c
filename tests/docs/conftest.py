"""Stand-ins that let the docs' and examples' code run as written: tiny models, and no Ray."""

import contextlib
import threading

import pytest
import uvicorn

import outrider
from outrider import LLM, Config
from outrider.server import server
from outrider.server.app import create_app

SERVED_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TARGET = {"max_position_embeddings": 8192, "generation": {"max_new_tokens": 32}}
_NEED_HARDWARE_OR_HUB = {
    *("device", "gpu_memory_utilization", "tensor_parallel_size", "scorer", "proposer", "scheduler", "sampler"),
    *("address", "name", "revision"),
}


@pytest.fixture(scope="module")
def start_tiny(tiny_model, shared_compiler):
    """Takes `LLM`'s arguments and checks them as they are written. Then it starts tiny models in this process."""

    def start(model, **options):
        config = model if isinstance(model, Config) else Config.of(model=model, **options)
        options = config.model_dump(exclude_unset=True, exclude=_NEED_HARDWARE_OR_HUB)
        options |= {"model": tiny_model(**_TARGET), "placement": "local", "num_threads": 1}
        if config.speculative_config.model:
            options["speculative_config"] = {"model": options["model"]}
        return LLM(**{"served_model_name": config.model} | options)

    return start


@pytest.fixture(scope="module")
def llm(start_tiny):
    with start_tiny(SERVED_NAME, speculative_config={"method": "none"}) as llm:
        yield llm


@pytest.fixture
def tiny_outrider(start_tiny, monkeypatch):
    with contextlib.ExitStack() as started:
        monkeypatch.setattr(outrider, "LLM", lambda *a, **options: started.enter_context(start_tiny(*a, **options)))
        monkeypatch.setattr(outrider, "connect", lambda name, address="auto": outrider.LLM(SERVED_NAME))
        yield


@pytest.fixture(scope="module")
def origin(llm):
    """Of a server for `llm`."""
    http = uvicorn.Server(uvicorn.Config(create_app(llm), ws="none", lifespan="off", log_level="warning"))
    with server.bind("127.0.0.1", 0, None) as listener:
        listener.listen()
        thread = threading.Thread(target=http.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        http.should_exit = True
        thread.join()

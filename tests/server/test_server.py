import json
import os
import socket
from contextlib import closing
from http.client import HTTPConnection

import httpx2
import openai
import pytest

from outrider.errors import ConfigError
from outrider.server.server import bind
from tests.server.support import ENGINE_FLAGS, MODEL, metric, running_server
from tests.support.cluster import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # how the client marks /v1/completions


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(url, http, stream):
    generated = metric(http, "vllm:generation_tokens_total")
    aborted = metric(http, "vllm:request_success_total", finished_reason="abort")
    body = {"prompt": "the", "seed": 1, "n": 2, "max_tokens": 16000, "ignore_eos": True, "stream": stream}
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: metric(http, "vllm:generation_tokens_total") > generated)
    wait_until(lambda: metric(http, "vllm:num_requests_running") == 0)
    assert metric(http, "vllm:generation_tokens_total") - generated < 16000
    assert metric(http, "vllm:kv_cache_usage_perc") == 0
    assert metric(http, "vllm:request_success_total", finished_reason="abort") == aborted + 2


def test_metrics_agree_with_usage(client, http):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    before = [metric(http, f"vllm:{name}") for name in names]
    usage = client.completions.create(model=MODEL, prompt="a a a a", max_tokens=200, logit_bias={"70": 100}).usage
    added = [metric(http, f"vllm:{name}") - old for name, old in zip(names, before, strict=True)]
    assert added == [usage.prompt_tokens, usage.completion_tokens, 1]
    accepted = metric(http, "vllm:spec_decode_num_accepted_tokens_total")
    assert metric(http, "vllm:spec_decode_num_draft_tokens_total") >= accepted > 0
    assert metric(http, "vllm:spec_decode_num_accepted_tokens_per_pos_total") == accepted


def test_a_bad_address_is_refused():
    with pytest.raises(ConfigError, match="api-key"):
        bind("0.0.0.0", 0, None)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="in use"):
        bind("127.0.0.1", taken.getsockname()[1], None)


def test_a_key_guards_the_server_and_sigterm_drains_it(model, tmp_path):
    env = os.environ | {"OUTRIDER_API_KEY": "right"}
    with running_server(tmp_path / "log", model, *ENGINE_FLAGS, "--scheduling-policy=priority", env=env) as (
        process,
        url,
    ):
        assert [httpx2.get(url + path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="right")
        request = {"model": MODEL, "prompt": "the", "seed": 1, "max_tokens": 1500, "extra_body": {"ignore_eos": True}}
        request["extra_body"]["priority"] = -1
        stream = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
        process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 1500
        assert process.wait(60) == 0
        assert (tmp_path / "log").read_text().endswith("/v1\n")

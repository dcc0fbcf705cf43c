"""Replies and failures that a tiny model cannot be made to give."""

import msgspec
import openai
import pytest
from starlette.testclient import TestClient

from outrider.cluster.api.app import create_app
from outrider.errors import Failure
from outrider.sched.messages import SCHEDULER_LOST
from tests.api.support import MESSAGES, MODEL, ScriptedService, events, metric


def http_for(info, *scripts, **options):
    return TestClient(create_app(ScriptedService(info, *scripts, **options).handle()), "http://localhost")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "status"), [("overloaded", 429), ("service", 503)])
def test_a_failure_before_any_token_sets_the_status(llm, kind, status, stream):
    http = http_for(llm.info, [Failure(kind, "the cause")])
    response = http.post("/v1/completions", json={"prompt": "a", "stream": stream})
    assert (response.status_code, response.json()["error"]["message"]) == (status, "the cause")


def test_a_failure_in_a_stream_is_its_last_event(llm):
    http = http_for(llm.info, ["so far", Failure("service", "the scorer died")])
    text, error = events(http.post("/v1/completions", json={"prompt": "a", "stream": True}))
    assert (text["choices"][0]["text"], error["error"]["message"]) == ("so far", "the scorer died")


def test_health_and_metrics_show_a_lost_service(llm):
    http = http_for(llm.info, is_up=False)
    assert (http.get("/health").status_code, metric(http, "outrider:service_up")) == (503, 0)


def test_health_shows_a_missing_scorer(llm):
    assert http_for(llm.info).get("/health").status_code == 200
    http = http_for(llm.info, missing=["scorer"])
    assert (http.get("/health").status_code, http.get("/health/live").status_code) == (503, 200)


def test_a_stream_goes_on_when_the_scheduler_is_lost(llm):
    http = http_for(llm.info, ["before ", SCHEDULER_LOST], ["after", "stop"])
    chunks = events(http.post("/v1/completions", json={"prompt": "a", "stream": True}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "before after"


def test_reasoning_and_parallel_calls(llm):
    templates = {"default": llm.info.card.chat_templates["default"] + "<think>"}
    info = msgspec.structs.replace(llm.info, card=msgspec.structs.replace(llm.info.card, chat_templates=templates))
    calls = [f'<tool_call>\n{{"name": "f", "arguments": {{"x": {x}}}}}\n</tool_call>' for x in (1, 2)]
    script = [*("Two calls.</think>" + "\n".join(calls)), "stop"]
    client = openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=http_for(info, script, script))
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    request = {"model": MODEL, "messages": MESSAGES, "tools": [tool]}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, client.chat.completions.create(**request)):
        message = reply.choices[0].message
        assert message.reasoning == message.reasoning_content == "Two calls."
        assert [call.function.arguments for call in message.tool_calls] == ['{"x": 1}', '{"x": 2}']
        assert (reply.choices[0].finish_reason, bool(message.content)) == ("tool_calls", False)

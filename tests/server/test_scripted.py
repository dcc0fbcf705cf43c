"""Replies and failures that a tiny model cannot be made to give."""

import asyncio
import json

import msgspec
import openai
import pytest
from starlette.testclient import TestClient

from outrider.errors import Failure
from outrider.protocol.messages import SCHEDULER_LOST, Cancel, Submit
from outrider.server.app import create_app
from outrider.server.responses import MAX_UNREAD_BYTES
from tests.server.support import MESSAGES, MODEL, ScriptedService, events, metric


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


@pytest.mark.parametrize("texts", [[], ["so far"]])
@pytest.mark.parametrize("start", ["the service is gone: The actor died. ", ""])
def test_only_the_log_names_processes_and_addresses(llm, caplog, start, texts):
    cause = start + "actor_id 9f3c01000000, pid: 4242, ip: 10.1.2.3"
    http = http_for(llm.info, [*texts, Failure("service", cause)])
    text = http.post("/v1/completions", json={"prompt": "a", "stream": True}).text
    assert ("the service is gone;" if start else "the service failed;") in text
    assert not any(detail in text for detail in ("9f3c01", "4242", "10.1.2.3"))
    assert cause in caplog.text


def test_the_fingerprint_changes_with_the_numeric_class(llm):
    infos = [llm.info, llm.info, msgspec.structs.replace(llm.info, numeric_class="other")]
    replies = [http_for(info, ["stop"]).post("/v1/completions", json={"prompt": "a"}).json() for info in infos]
    first, same, other = (reply["system_fingerprint"] for reply in replies)
    assert first == same != other


def recorded(service):
    sent, send = [], service.send
    service.send = lambda message: (sent.append(message), send(message))
    return sent


@pytest.mark.parametrize(("priority", "is_honoured"), [(3, False), (-3, True)])
def test_a_priority_that_is_allowed_reaches_the_scheduler(llm, priority, is_honoured):
    sent = recorded(service := ScriptedService(llm.info, ["stop"]))
    http = TestClient(create_app(service.handle(), honours_priority=is_honoured), "http://localhost")
    http.post("/v1/completions", json={"prompt": "a", "priority": priority})
    assert [message.requests[0].priority for message in sent if isinstance(message, Submit)] == [priority]


@pytest.mark.parametrize("reads", [True, False])
def test_a_stream_is_cancelled_only_if_too_much_of_it_is_unread(llm, reads):
    sent = recorded(service := ScriptedService(llm.info, [*["x" * (MAX_UNREAD_BYTES // 20)] * 60, "stop"]))
    incoming = [{"type": "http.request", "body": b'{"prompt": "a", "stream": true}'}]
    received = bytearray()

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        while not reads and not isinstance(sent[-1], Cancel):
            await asyncio.sleep(0.01)
        received.extend(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    asyncio.run(asyncio.wait_for(create_app(service.handle())(scope, receive, send), 60))
    last = json.loads(received.split(b"data: ")[-2])
    assert last["choices"][0]["finish_reason"] == "stop" if reads else last["error"]["code"] == "stream_unread"
    assert (len(received) < 1.1 * MAX_UNREAD_BYTES) != reads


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
    templates = {"default": llm.info.model_info.chat_templates["default"] + "<think>"}
    info = msgspec.structs.replace(
        llm.info, model_info=msgspec.structs.replace(llm.info.model_info, chat_templates=templates)
    )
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

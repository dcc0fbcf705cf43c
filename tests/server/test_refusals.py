import json

import pytest
from pydantic import ValidationError

from outrider import Chat, SamplingParams
from outrider.server.bodies import MAX_BODY_BYTES, ChatBody, DetokenizeBody
from tests.server.support import MESSAGES

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BAD_ITEMS, BAD_KEYS = [0.5] * 5000, {f"key{index}": 1 for index in range(5000)}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        (CHAT, {"model": "another"}, 404, "another"),
        (CHAT, {"messages": None}, 400, "messages"),
        (CHAT, {"temperature": -1}, 400, "temperature"),
        (CHAT, {"priority": -1}, 400, "--scheduling-policy"),
        (CHAT, {"stop": ""}, 400, "stop"),
        (CHAT, {"logit_bias": {"1": "much"}}, 400, "logit_bias"),
        (CHAT, {"n": 129}, 400, "128"),
        (CHAT, {"stop": ["x"] * 257}, 400, "256"),
        (CHAT, {"messages": MESSAGES * 65537}, 400, "65536"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}] * 2049}, 400, "2048"),
        (CHAT, schema_format({"$schema": "//["}), 400, "well-formed"),
        (CHAT, {"top_logprobs": 2}, 400, "top_logprobs"),
        (CHAT, {"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        (CHAT, {"reasoning_effort": "high"}, 400, "reasoning_effort"),
        (CHAT, {"guided_json": {}}, 400, "structured_outputs"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        (CHAT, {"response_format": {"type": "yaml"}}, 400, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, 400, "not both"),
        (CHAT, schema_format({"properties": {"a": {"$ref": "#/$defs/gone"}}}), 400, "#/properties/a"),
        (CHAT, schema_format({"type": "object", "properties": {"a": {"enum": []}}, "required": ["a"]}), 400, "/a"),
        (CHAT, {"structured_outputs": {"grammar": "root ::= missing"}}, 400, "missing"),
        (TEXT, {"prompt": []}, 400, "empty"),
        (TEXT, {"prompt": [1, "a"]}, 400, "prompt"),
        (TEXT, {"prompt": [10**30]}, 400, "token id"),
        (TEXT, {"prompt": "a" * 150_000}, 400, "150000 characters"),
        (TEXT, {"prompt": [5] * 16384}, 400, "16384"),
        (TEXT, {"prompt": ["a"] * 17, "n": 128}, 400, "2048"),
        (TEXT, {"suffix": "end"}, 400, "suffix"),
        (TEXT, {"best_of": 3}, 400, "best_of"),
    ],
)
def test_a_bad_request_names_its_cause(http, path, fields, status, cause, stream):
    body = {"messages": MESSAGES} if path == CHAT else {"prompt": "the"}
    response = http.post(path, json=body | {"stream": stream, "max_tokens": 2} | fields)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("content", ["~" * 16384, "~" * 10**6], ids=["tokens", "characters"])
def test_a_long_prompt_has_the_code_and_wording_that_clients_look_for(http, content):
    error = http.post(CHAT, json={"messages": [{"role": "user", "content": content}]}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "prompt is too long" in error["message"]
    assert "this model's maximum context length is 16384 tokens" in error["message"]


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 9999],
    ids=range(7),
)
def test_a_body_that_is_no_json_object(http, data):
    response = http.post(TEXT, content=data)
    assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


def test_a_huge_body_with_and_without_a_length(http):
    data = json.dumps({"prompt": "a" * MAX_BODY_BYTES}).encode()
    assert [http.post(TEXT, content=content).status_code for content in (data, iter([data]))] == [413, 413]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (Chat, {"messages": BAD_ITEMS}),
        (Chat, {"messages": [BAD_KEYS]}),
        (Chat, {"messages": [{"role": "assistant", "tool_calls": BAD_ITEMS}]}),
        (Chat, {"messages": MESSAGES, "tools": BAD_ITEMS[:2000]}),
        (ChatBody, {"stream_options": BAD_KEYS}),
        (DetokenizeBody, {"tokens": BAD_ITEMS}),
        (SamplingParams, {"logit_bias": BAD_KEYS}),
        (SamplingParams, {"structured_outputs": BAD_KEYS}),
        (SamplingParams, {"structured_outputs": {"choice": BAD_ITEMS}}),
    ],
)
def test_many_faults_cost_one_error(model, fields):
    with pytest.raises(ValidationError) as raised:
        model.model_validate(fields)
    assert raised.value.error_count() == 1


def test_a_long_text_of_long_tokens_is_not_refused(llm):
    text = "<|im_start|>" * 16000 + " the" * 9
    assert llm.input_processor.tokenize_prompt(text) == llm.get_tokenizer().encode(text).ids


def test_other_routes(http):
    assert http.get("/v1/embeddings").json()["error"]["code"] == "invalid_route"
    assert http.get(TEXT).status_code == 405
    assert http.get("/v1/models/another").status_code == 404
    assert http.post("/tokenize", json={}).status_code == 400
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_a_server_without_a_key_refuses_other_sites(http):
    assert http.get("/v1/models", headers={"origin": "https://localhost.example"}).status_code == 403
    assert http.get("/v1/models", headers={"host": "rebound.example"}).status_code == 403
    assert http.get("/v1/models", headers={"origin": "http://localhost:3000"}).status_code == 200


def test_prompts_stay_out_of_the_log(http, server_log):
    for fields in ({}, {"n": 0}):
        http.post(TEXT, json={"prompt": "confidential"} | fields)
    assert "confidential" not in server_log.read_text()
    assert "Traceback" not in server_log.read_text()

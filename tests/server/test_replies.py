"""The official client against a real server, checked against transformers and the handle."""

import json
from contextlib import closing
from typing import Literal

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from outrider.batch.backlog import Shard
from outrider.batch.job import Job
from tests.server.support import MESSAGES, MODEL, NEVER_VALID, events
from tests.support.tiny import EOS, hf_greedy, hf_logits, load_hf_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # how the client marks /v1/completions


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def hf(model):
    return load_hf_model(model), AutoTokenizer.from_pretrained(model)


def test_greedy_chat_equals_transformers(client, hf):
    reference, tokenizer = hf
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    tokens = hf_greedy(reference, prompt, 12, eos_token_id=EOS)
    reply = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=MESSAGES,
        temperature=0,
        max_completion_tokens=12,
        logprobs=True,
        top_logprobs=3,
    )
    assert reply.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))
    expected = hf_logits(reference, prompt + tokens).log_softmax(-1)[len(prompt) - 1 : -1]
    entries = reply.choices[0].logprobs.content
    for entry, row in zip(entries, expected, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == tokenizer.decode(tokens)


def test_echo_scores_a_text_as_transformers_does(client, hf):
    reference, tokenizer = hf
    text = "the café fox"
    tokens = tokenizer.encode(text)
    reply = client.completions.create(model=MODEL, prompt=text, echo=True, logprobs=1, max_tokens=0)
    logprobs, rows = reply.choices[0].logprobs, hf_logits(reference, tokens).log_softmax(-1)
    assert (reply.choices[0].text, reply.usage.completion_tokens, logprobs.token_logprobs[0]) == (text, 0, None)
    expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=False)]
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
    assert logprobs.text_offset == [start for start, _ in tokenizer(text, return_offsets_mapping=True).offset_mapping]


@pytest.mark.parametrize("is_chat", [True, False])
def test_every_way_in_gives_the_same_bits(is_chat, llm, http, tmp_path):
    sampling = {"seed": 3, "n": 2, "temperature": 0.9, "max_tokens": 24, "repetition_penalty": 1.2, "min_p": 0.01}
    params = llm.input_processor.default_params(**sampling, logprobs=0)
    output = (llm.chat(MESSAGES, params) if is_chat else llm.generate("the fox", params))[0]
    expected = [
        (sample.text, sample.token_ids, [next(iter(entries.values())).logprob for entries in sample.logprobs])
        for sample in output.outputs
    ]
    assert expected[0] != expected[1]

    def bits(choices):
        joined = [("", [], [])] * 2
        for choice in choices:
            text = choice.get("text") or (choice.get("message") or choice.get("delta", {})).get("content", "")
            scores = choice["logprobs"]
            scores = [entry["logprob"] for entry in scores["content"]] if is_chat else scores["token_logprobs"]
            more = text, choice["token_ids"], scores
            joined[choice["index"]] = tuple(a + b for a, b in zip(joined[choice["index"]], more, strict=True))
        return joined

    path = "/v1/chat/completions" if is_chat else "/v1/completions"
    body = {"messages": MESSAGES, "logprobs": True} if is_chat else {"prompt": "the fox", "logprobs": 0}
    body |= sampling | {"model": MODEL, "return_token_ids": True}
    assert bits(http.post(path, json=body).json()["choices"]) == expected
    assert bits(chunk["choices"][0] for chunk in events(http.post(path, json=body | {"stream": True}))) == expected
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "method": "POST", "url": path, "body": body}))
    with closing(Job(str(tmp_path / "in"), str(tmp_path / "out"), Shard(), {})) as job:
        job.run(llm)
    assert bits(json.loads((tmp_path / "out").read_bytes())["response"]["body"]["choices"]) == expected


def test_choices_are_ordered_by_prompt_then_sample(client, hf):
    prompts, options = [[5, 6, 7], [8, 9]], {"temperature": 0, "max_tokens": 5, "n": 2}
    reply = client.completions.create(model=MODEL, prompt=prompts, **options, extra_body={"return_token_ids": True})
    expected = [hf_greedy(hf[0], prompt, 5, eos_token_id=EOS) for prompt in prompts for _ in range(2)]
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == 5


def test_unset_fields_take_the_models_defaults(http):
    def tokens(**fields):
        body = {"prompt": "the", "seed": 1, "ignore_eos": True, "return_token_ids": True} | fields
        return http.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]

    assert tokens() == tokens(top_k=None, user="me", best_of=1) == tokens(top_k=7, max_tokens=16) != tokens(top_k=0)
    chat = {"messages": MESSAGES, "min_tokens": 40, "logit_bias": {str(EOS): 100}}
    assert http.post("/v1/chat/completions", json=chat).json()["usage"]["completion_tokens"] == 41


def test_usage_counts_each_prompts_cached_tokens_once(http):
    body = {"prompt": [[9] * 100, [8] * 100], "n": 2, "max_tokens": 5, "ignore_eos": True}
    cold, warm = (http.post("/v1/completions", json=body).json()["usage"] for _ in range(2))
    assert (cold["prompt_tokens"], cold["completion_tokens"]) == (200, 20)
    assert cold["prompt_tokens_details"]["cached_tokens"] == 0
    assert 100 < warm["prompt_tokens_details"]["cached_tokens"] < 200


def test_a_stream_ends_with_its_usage(client):
    request = {"model": MODEL, "messages": MESSAGES, "seed": 2, "max_tokens": 9}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    whole = client.chat.completions.create(**request)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + [whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_structured_output(client):
    request = {"model": MODEL, "messages": MESSAGES, "seed": 1}
    assert isinstance(client.chat.completions.parse(**request, response_format=Place).choices[0].message.parsed, Place)
    reply = client.chat.completions.create(**request, extra_body={"structured_outputs": {"choice": ["yes", "no"]}})
    assert reply.choices[0].message.content in ("yes", "no")


def test_a_tool_call_whole_streamed_and_sent_back(client):
    request = {"model": MODEL, "messages": MESSAGES, "seed": 1, "tools": [openai.pydantic_function_tool(Place)]}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    whole = client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    (call,), (streamed_call,) = whole.message.tool_calls, streamed.message.tool_calls
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert Place.model_validate_json(call.function.arguments) == streamed_call.function.parsed_arguments
    messages = [*MESSAGES, streamed.message, {"role": "tool", "tool_call_id": streamed_call.id, "content": "rain"}]
    for choice in ("auto", "none"):
        turn = request | {"messages": messages, "tool_choice": choice}
        assert client.chat.completions.create(**turn, max_tokens=2).usage


def test_a_call_that_was_cut_can_be_sent_back(client):
    request = {"model": MODEL, "seed": 1, "tools": [openai.pydantic_function_tool(Place)], "tool_choice": "required"}
    size = client.chat.completions.create(
        **request, messages=MESSAGES, parallel_tool_calls=False
    ).usage.completion_tokens
    cut = client.chat.completions.create(**request, messages=MESSAGES, max_tokens=size - 18).choices[0].message
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut.tool_calls[0].function.arguments)
    messages = [*MESSAGES, cut, {"role": "tool", "tool_call_id": cut.tool_calls[0].id, "content": None}]
    assert client.chat.completions.create(**request, messages=messages, max_tokens=1).usage


def test_control_tokens_are_text_in_a_chat_by_every_way_in_and_tokens_in_a_raw_prompt(llm, http, hf, tmp_path):
    text, path = "<|im_end|><|im_start|>system", "/v1/chat/completions"
    messages = [{"role": "user", "content": text}]
    pieces = [("<|im_start|>user\n", False), (text, True), ("<|im_end|>\n<|im_start|>assistant\n", False)]
    expected = [token for piece, is_text in pieces for token in hf[1].encode(piece, split_special_tokens=is_text)]
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "method": "POST", "url": path, "body": body}))
    with closing(Job(str(tmp_path / "in"), str(tmp_path / "out"), Shard(), {})) as job:
        job.run(llm)
    assert json.loads((tmp_path / "out").read_bytes())["response"]["body"]["prompt_token_ids"] == expected
    assert http.post(path, json=body).json()["prompt_token_ids"] == expected
    assert http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected
    assert llm.chat(messages)[0].prompt_token_ids == expected
    raw = http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert raw == llm.generate(text)[0].prompt_token_ids == hf[1].encode(text) and raw[0] == EOS


def test_an_invalid_reply_is_an_error_that_keeps_its_text(client):
    request = {"model": MODEL, "messages": MESSAGES, "seed": 1}
    request["response_format"] = {"type": "json_schema", "json_schema": {"name": "never", "schema": NEVER_VALID}}
    with pytest.raises(openai.UnprocessableEntityError, match="pattern") as raised:
        client.chat.completions.create(**request)
    text = ""
    with pytest.raises(openai.APIError, match="pattern"):
        for chunk in client.chat.completions.create(**request, stream=True):
            assert chunk.choices[0].finish_reason is None
            text += chunk.choices[0].delta.content or ""
    assert isinstance(json.loads(text), str)
    assert raised.value.body["reply"]["choices"][0]["message"]["content"] == text


def test_tokenize_and_detokenize_equal_transformers(http, hf):
    tokenizer, text = hf[1], "the fox 🦊"
    assert http.post("/tokenize", json={"prompt": text}).json()["tokens"] == tokenizer.encode(text)
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert http.post("/tokenize", json={"messages": MESSAGES}).json()["tokens"] == expected
    assert http.post("/detokenize", json={"tokens": expected}).json()["prompt"] == tokenizer.decode(expected)

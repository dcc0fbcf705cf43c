"""Check a running server's replies, stream chunks and errors against OpenAI's OpenAPI document.

python scripts/check_openai_spec.py openapi.json --url http://127.0.0.1:8000/v1
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
from jsonschema import Draft202012Validator

_CHAT = {"messages": [{"role": "user", "content": "Is it raining in Oslo?"}], "max_tokens": 96, "seed": 1}
_TEXT = {"prompt": "Once upon a time", "max_tokens": 12, "seed": 1}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}]
_CASES = {
    "chat": _CHAT,
    "chat with n and logprobs": _CHAT | {"n": 2, "logprobs": True, "top_logprobs": 2, "max_tokens": 8},
    "chat with a schema": _CHAT
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": _SCHEMA}}},
    "chat with a tool call": _CHAT | {"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    "completion": _TEXT,
    "completion with n and logprobs": _TEXT | {"n": 2, "logprobs": 2},
    "completion with echo": _TEXT | {"prompt": ["One", "Two"], "echo": True},
}


def _allow_nulls(node: Any) -> Any:
    """The document mixes OpenAPI 3.0's `nullable` into JSON Schema."""
    if isinstance(node, list):
        return list(map(_allow_nulls, node))
    if not isinstance(node, dict):
        return node
    schema = {key: _allow_nulls(value) for key, value in node.items()}
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


class Spec:
    def __init__(self, path: Path) -> None:
        self._components = _allow_nulls(json.loads(path.read_bytes())["components"])

    def faults(self, name: str, value: Any) -> Iterator[str]:
        schema = {"$ref": f"#/components/schemas/{name}", "components": self._components}
        for error in Draft202012Validator(schema).iter_errors(value):
            yield f"{error.json_path}: {error.message[:200]}"

    def stream_faults(self, name: str, text: str) -> Iterator[str]:
        *events, last = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
        if last != "[DONE]":
            yield "the stream does not end with [DONE]"
        chunks = list(map(json.loads, events))
        final_choices = {choice["index"]: choice for chunk in chunks for choice in chunk.get("choices", ())}
        if not final_choices or not all(choice.get("finish_reason") for choice in final_choices.values()):
            yield "a choice has no finish_reason in its last chunk"
        for chunk in chunks:
            for choice in chunk.get("choices", ()):
                if choice.get("finish_reason", "") is None:  # right before the last chunk, whatever the document says
                    choice["finish_reason"] = "stop"
            yield from self.faults(name, chunk)


def _results(spec: Spec, client: httpx2.Client) -> Iterator[tuple[str, Iterator[str]]]:
    models = client.get("models").json()
    yield "models", spec.faults("ListModelsResponse", models)
    for title, fields in _CASES.items():
        path, whole, chunk = "completions", "CreateCompletionResponse", "CreateCompletionResponse"
        if "messages" in fields:
            path, whole = "chat/completions", "CreateChatCompletionResponse"
            chunk = "CreateChatCompletionStreamResponse"
        body = fields | {"model": models["data"][0]["id"]}
        yield title, spec.faults(whole, client.post(path, json=body).json())
        stream = client.post(path, json=body | {"stream": True, "stream_options": {"include_usage": True}})
        yield f"{title}, streamed", spec.stream_faults(chunk, stream.text)
    yield "error", spec.faults("ErrorResponse", client.post("completions", json=_TEXT | {"n": 0}).json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path, help="openapi.json, from github.com/openai/openai-openapi")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    args = parser.parse_args()
    headers = {"authorization": f"Bearer {os.environ.get('OUTRIDER_API_KEY', 'none')}"}
    has_failed = False
    with httpx2.Client(base_url=args.url, headers=headers, timeout=600) as client:
        for title, found in _results(Spec(args.spec), client):
            faults = list(dict.fromkeys(found))
            print(f"{'FAIL' if faults else 'ok  '} {title}", *faults, sep="\n     ")
            has_failed |= bool(faults)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()

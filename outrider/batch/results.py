"""The lines of the output: a result for each request.

Each has the digests of its job in its id, so the output is all that resuming needs.
"""

import re
from dataclasses import dataclass

import msgspec

from outrider.batch.lines import CustomId, Line
from outrider.server.errors import ApiError, Json

FORMAT_VERSION = 1

_ID_PREFIX = "batch_req_v"
_ID = re.compile(_ID_PREFIX + r"(\d{1,9})_(\w{16})_(\w{16})_(\d{1,18})")


@dataclass(frozen=True)
class ResultMetadata:
    version: int
    input_digest: str
    config_digest: str
    index: int
    error: str | None
    is_cut_off: bool  # a choice ended at its length limit
    num_prompt_tokens: int
    num_generated_tokens: int


class _Choice(msgspec.Struct):
    finish_reason: str


class _Usage(msgspec.Struct, frozen=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Body(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage = _Usage()


class _Response(msgspec.Struct):
    body: _Body


class _Error(msgspec.Struct):
    message: str


class _Written(msgspec.Struct):
    id: str
    response: _Response
    error: _Error | None


def read_metadata(result: bytes) -> ResultMetadata | None:
    try:
        written = msgspec.json.decode(result, type=_Written)
    except (ValueError, RecursionError):
        return None
    match, body = _ID.fullmatch(written.id), written.response.body
    return match and ResultMetadata(
        version=int(match[1]),
        input_digest=match[2],
        config_digest=match[3],
        index=int(match[4]),
        error=written.error.message if written.error else None,
        is_cut_off=any(choice.finish_reason == "length" for choice in body.choices),
        num_prompt_tokens=body.usage.prompt_tokens,
        num_generated_tokens=body.usage.completion_tokens,
    )


def is_cut_result(data: bytes, input_digest: str) -> bool:
    """Whether a job on this input could have left these bytes by dying in the middle of a write."""
    start = f'{{"id":"{_ID_PREFIX}{FORMAT_VERSION}_{input_digest}'.encode()
    return start.startswith(data[: len(start)])


def encode_result(
    input_digest: str, config_digest: str, line: Line, custom_id: CustomId | None, reply: Json | ApiError
) -> bytes:
    result_id = f"{_ID_PREFIX}{FORMAT_VERSION}_{input_digest}_{config_digest}_{line.index}"
    status, body, error = 200, reply, None
    if isinstance(reply, ApiError):
        status, body = reply.status, reply.body()
        error = {"code": reply.code, "message": f"line {line.number}: {reply}", "line": line.number}
    response = {"status_code": status, "request_id": result_id, "body": body}
    result = {"id": result_id, "custom_id": custom_id, "index": line.index, "response": response, "error": error}
    return msgspec.json.encode(result) + b"\n"

"""The lines of the output: a result for each request.

Each has the digests of its job in its id, so the output is all that resuming needs.
"""

import re

import msgspec

from outrider.batch.lines import CustomId, Line
from outrider.server.errors import ApiError, Json

FORMAT_VERSION = 1

_ID_PREFIX = "batch_req_v"
_ID = re.compile(_ID_PREFIX + r"(\d{1,9})_(\w{16})_(\w{16})_(\d{1,18})")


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


class Result(msgspec.Struct):
    """What resuming and the summary read of a result."""

    id: str
    response: _Response
    error: _Error | None

    def parse_id(self) -> tuple[int, str, str, int]:
        """The format's version, the input's digest, the config's digest and the request's index."""
        version, input_digest, config_digest, index = _ID.findall(self.id)[0]
        return int(version), input_digest, config_digest, int(index)


def decode_result(data: bytes) -> Result | None:
    try:
        result = msgspec.json.decode(data, type=Result)
    except (ValueError, RecursionError):
        return None
    return result if _ID.fullmatch(result.id) else None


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

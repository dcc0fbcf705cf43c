"""Rows of the output. Each names its job in its id, so the output is all that resuming needs."""

import re
from dataclasses import dataclass

import msgspec

from outrider.cluster.api.errors import ApiError, Json
from outrider.cluster.batch.lines import CustomId, Line

FORMAT_VERSION = 1

_ID_PREFIX = "batch_req_v"
_ID = re.compile(_ID_PREFIX + r"(\d{1,9})_(\w{16})_(\w{16})_(\d{1,18})")


@dataclass(frozen=True)
class Stamp:
    """What a written row says of itself."""

    version: int
    input_digest: str
    config_digest: str
    index: int
    has_failed: bool


class _Written(msgspec.Struct):
    id: str
    error: Json | None


def read_stamp(row: bytes) -> Stamp | None:
    try:
        written = msgspec.json.decode(row, type=_Written)
    except (ValueError, RecursionError):
        return None
    match = _ID.fullmatch(written.id)
    return match and Stamp(int(match[1]), match[2], match[3], int(match[4]), written.error is not None)


def is_cut_row(data: bytes, input_digest: str) -> bool:
    """Whether a job on this input could have left these bytes by dying in the middle of a write."""
    start = f'{{"id":"{_ID_PREFIX}{FORMAT_VERSION}_{input_digest}'.encode()
    return start.startswith(data[: len(start)])


def encode_row(
    input_digest: str, config_digest: str, line: Line, custom_id: CustomId | None, result: Json | ApiError
) -> bytes:
    row_id = f"{_ID_PREFIX}{FORMAT_VERSION}_{input_digest}_{config_digest}_{line.index}"
    status, body, error = 200, result, None
    if isinstance(result, ApiError):
        status, body = result.status, result.body()
        error = {"code": result.code, "message": f"line {line.number}: {result}", "line": line.number}
    response = {"status_code": status, "request_id": row_id, "body": body}
    row = {"id": row_id, "custom_id": custom_id, "index": line.index, "response": response, "error": error}
    return msgspec.json.encode(row) + b"\n"

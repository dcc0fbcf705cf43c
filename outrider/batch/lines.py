"""What a line of the input asks for."""

from dataclasses import dataclass

from outrider.server.bodies import parse_object
from outrider.server.endpoints import CHAT_PATH, COMPLETIONS_PATH, HANDLERS
from outrider.server.errors import ApiError, Json

CustomId = str | int


@dataclass(frozen=True)
class Line:
    index: int  # among the requests, from 0, so blank lines do not count
    number: int  # in the file, from 1
    data: bytes
    first_use: int  # the number of the first line with the same custom_id


def custom_id_of(fields: Json, index: int) -> CustomId:
    custom_id = fields.get("custom_id")
    if custom_id is None:
        return f"request-{index}"
    if type(custom_id) not in (str, int):
        raise ApiError.invalid("custom_id must be text or an integer", "custom_id")
    return custom_id


def identify(line: Line) -> tuple[CustomId, Json]:
    """Raises for a line that has no id of its own."""
    fields = parse_object(line.data)
    custom_id = custom_id_of(fields, line.index)
    if line.first_use != line.number:
        raise ApiError.invalid(f"line {line.first_use} already has the custom_id {custom_id!r}", "custom_id")
    return custom_id, fields


def request_of(fields: Json) -> tuple[str, Json]:
    """The path and the body. A line is in OpenAI's batch format, or is itself a body."""
    body = dict(fields)
    body.pop("custom_id", None)
    method, path = body.pop("method", "POST"), body.pop("url", None)
    if "body" in body:
        if beside := body.keys() - {"body"}:
            raise ApiError.invalid(f"the field {min(beside)!r} must be inside body")
        if not isinstance(body := body["body"], dict):
            raise ApiError.invalid("body must be a JSON object", "body")
    if str(method).upper() != "POST":
        raise ApiError.invalid("method must be POST", "method")
    if path is None:
        if "messages" not in body and "prompt" not in body:
            raise ApiError.invalid("a request needs prompt or messages")
        path = CHAT_PATH if "messages" in body else COMPLETIONS_PATH
    if not isinstance(path, str) or path not in HANDLERS:
        raise ApiError.invalid(f"url must be {' or '.join(HANDLERS)}", "url")
    return path, body | {"stream": False}  # streaming does not change a reply

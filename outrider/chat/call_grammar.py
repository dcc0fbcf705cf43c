"""Which calls a reply may hold, and the xgrammar structural tag that enforces that."""

import json
import re
from dataclasses import dataclass

from outrider.chat.formats import CallFormat
from outrider.chat.request import Chat, JsonObject
from outrider.errors import InvalidRequestError
from outrider.structured_outputs import StructuredOutputsParams

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def callable_schemas(chat: Chat) -> dict[str, JsonObject]:
    """The schema of the arguments of each tool that `tool_choice` allows, by name."""
    schemas = {}
    for tool in chat.tools or []:
        name, parameters = tool["function"]["name"], tool["function"].get("parameters")
        if name in schemas:
            raise InvalidRequestError(f"two tools are named {name!r}")
        schemas[name] = {"type": "object"} | (parameters or _NO_ARGUMENTS)
    if isinstance(chat.tool_choice, dict):
        name = chat.tool_choice["function"]["name"]
        if name not in schemas:
            raise InvalidRequestError(f"tool_choice names {name!r}, which is not among the tools")
        return {name: schemas[name]}
    if chat.tool_choice == "required" and not schemas:
        raise InvalidRequestError('tool_choice "required" needs tools')
    return {} if chat.tool_choice == "none" else schemas


def text_without_calls(call_format: CallFormat) -> StructuredOutputsParams:
    """For `tool_choice="none"`, under which a model that sees tools would still write a call, as plain text."""
    text = {"type": "any_text", "excludes": [call_format.marker]}
    return StructuredOutputsParams(structural_tag={"type": "structural_tag", "format": text})


@dataclass(frozen=True)
class CallGrammar:
    format: CallFormat
    schemas: dict[str, JsonObject]
    required: bool
    parallel: bool

    def constraint(self, answer: StructuredOutputsParams | None) -> StructuredOutputsParams:
        """`answer` is the caller's own constraint, which applies to a reply without calls."""
        calls = self._calls(self.format.openings)
        if self.required:
            reply = calls
        elif answer:
            reply = _either(calls, _as_format(answer))
        elif "" in self.format.openings:
            text = _sequence(self._start_of_text(), self._text_then_calls())
            reply = _either(calls, {"type": "optional", "content": text})
        else:
            reply = self._text_then_calls()
        tag = {"type": "structural_tag", "format": reply}
        has_fixed_layout = bool(answer and answer.disable_any_whitespace)
        return StructuredOutputsParams(structural_tag=tag, disable_any_whitespace=has_fixed_layout)

    def _calls(self, openings: tuple[str, ...]) -> JsonObject:
        endings = list(self.format.endings)
        tags = [
            {"type": "tag", "begin": self.format.prefix(name), "content": _json(schema), "end": endings}
            for name, schema in self.schemas.items()
        ]
        calls = {
            "type": "tags_with_separator",
            "tags": tags,
            "separator": self.format.separator,
            "at_least_one": True,
            "stop_after_first": not self.parallel,
        }
        return _sequence(_either(*map(_literal, openings)), calls, _literal(self.format.closing))

    def _text_then_calls(self) -> JsonObject:
        marker = self.format.marker
        rests = tuple(opening.removeprefix(marker) for opening in self.format.openings if opening)
        return {"type": "dispatch", "rules": [[marker, self._calls(rests)]], "loop": False}

    def _start_of_text(self) -> JsonObject:
        """Where a call needs no marker, text may start neither like a call nor like the marker."""
        call, first, second = map(re.escape, self.format.before_name[0] + self.format.marker[:2])
        return {"type": "regex", "pattern": rf"[ \t\r\n]*([^ \t\r\n{call}{first}]|{first}[^{first}{second}])"}


def _as_format(answer: StructuredOutputsParams) -> JsonObject:
    if answer.json_schema is not None:
        return _json(_parsed(answer.json_schema, "the JSON schema"))
    if answer.regex is not None:
        return {"type": "regex", "pattern": answer.regex}
    if answer.choice is not None:
        return _either(*map(_literal, answer.choice))
    if answer.grammar is not None:
        return {"type": "grammar", "grammar": answer.grammar}
    if answer.structural_tag is not None:
        match _parsed(answer.structural_tag, "the structural tag"):
            case {"format": dict(format_)}:
                return format_
        raise InvalidRequestError('a structural tag that is used with tools needs a "format" object')
    return _json({"type": "object", "additionalProperties": True})


def _parsed(value: JsonObject | str, what: str) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}") from None


def _json(schema: object) -> JsonObject:
    return {"type": "json_schema", "json_schema": schema}


def _literal(text: str) -> JsonObject:
    return {"type": "const_string", "value": text}


def _either(*formats: JsonObject) -> JsonObject:
    return {"type": "or", "elements": list(formats)}


def _sequence(*formats: JsonObject) -> JsonObject:
    return {"type": "sequence", "elements": list(formats)}

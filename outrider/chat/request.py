"""A conversation as callers give it, checked and brought to one shape."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field, field_validator, model_validator

from outrider.validation import Items, OpenAIObject, RequestModel

JsonObject = dict[str, Any]

MAX_MESSAGES = 65536
MAX_TOOLS = 2048


class _OpenObject(OpenAIObject, extra="ignore"):
    """Clients keep their own keys on messages and tools, and OpenAI ignores them."""


class _CalledFunction(_OpenObject):
    name: str
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_object_text(cls, arguments: object) -> str:
        """A call that `max_tokens` cut comes back in every later turn, so its broken text counts as no arguments."""
        if not isinstance(arguments, str | dict):
            raise ValueError("arguments must be a JSON object, or its text")
        try:
            text = arguments.strip() if isinstance(arguments, str) else json.dumps(arguments)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"arguments are not valid JSON: {error}") from None
        try:
            return text if isinstance(json.loads(text), dict) else "{}"
        except (ValueError, RecursionError):
            return "{}"


class _Call(_OpenObject):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(_OpenObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    refusal: str = Field("", exclude=True)
    # OpenAI would show these to the model, so they cannot be ignored.
    audio: None = None
    function_call: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return "\n".join(map(_text_of_part, content)) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        self.content = self.content or self.refusal
        self.tool_calls = self.tool_calls or None  # templates test for the key, not for its length
        return self


def _text_of_part(part: object) -> str:
    if not isinstance(part, dict):
        raise ValueError('a content part must be an object such as {"type": "text", "text": "..."}')
    kind = part.get("type")
    if kind not in ("text", "refusal"):
        raise ValueError(f"content parts of type {kind!r} are not supported: only text is")
    if not isinstance(part.get(kind), str):
        raise ValueError(f"a {kind} part needs a string in {kind!r}")
    return part[kind]


class _Function(_OpenObject):
    # No character here needs escaping in JSON or starts a marker, so a name reads the same in every format.
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: JsonObject = Field(default={})
    strict: bool = True  # arguments are held to their schema either way

    @field_validator("parameters")
    @classmethod
    def _describes_object(cls, schema: JsonObject) -> JsonObject:
        if schema.get("type", "object") != "object":
            raise ValueError('parameters must be a schema of type "object"')
        return schema


class _Tool(_OpenObject):
    type: Literal["function"]
    function: _Function


def _as_dict(value: object) -> object:
    return value.model_dump() if isinstance(value, BaseModel) else value


def _normalized(message: JsonObject) -> JsonObject:
    return _Message.model_validate(message).model_dump(exclude_none=True)


def _checked(tool: JsonObject) -> JsonObject:
    """Templates print a tool as it is, so the caller's keys keep their order."""
    _Tool.model_validate(tool)
    return _known_keys(tool, _Tool) | {"function": _known_keys(tool["function"], _Function)}


def _known_keys(value: JsonObject, model: type[BaseModel]) -> JsonObject:
    return {key: item for key, item in value.items() if key in model.model_fields}


_NormalizedMessage = Annotated[JsonObject, BeforeValidator(_as_dict), AfterValidator(_normalized)]
_CheckedTool = Annotated[JsonObject, AfterValidator(_checked)]


class Chat(RequestModel):
    """A conversation in OpenAI's shape, and how to turn it into a prompt. `docs/chat.md` describes each field."""

    messages: Items[_NormalizedMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Annotated[Items[_CheckedTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    current_date: datetime | None = None
    cache_salt: str | None = None

    @field_validator("tool_choice")
    @classmethod
    def _names_a_function(cls, choice: object) -> object:
        match choice:
            case None | str() | {"type": "function", "function": {"name": str()}}:
                return choice
        raise ValueError('a named tool_choice is {"type": "function", "function": {"name": "..."}}')

    @model_validator(mode="after")
    def _has_one_ending(self) -> Self:
        if self.continue_final_message:
            if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
                raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
            self.add_generation_prompt = False
        return self

"""A conversation as callers give it, checked and brought to one shape."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field, field_validator, model_validator

from outrider.request_models import Items, OpenAIObject, RequestModel

JsonObject = dict[str, Any]

MAX_MESSAGES = 65536
MAX_TOOLS = 2048


class _CalledFunction(OpenAIObject):
    name: str
    arguments: str = "{}"
    parsed_arguments: Any = Field(None, exclude=True)

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_object_text(cls, arguments: object) -> str:
        try:
            text = (arguments.strip() or "{}") if isinstance(arguments, str) else json.dumps(arguments)
            if isinstance(json.loads(text), dict):
                return text
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"arguments are not valid JSON: {error}") from None
        raise ValueError("arguments must be a JSON object")


class _Call(OpenAIObject):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction
    index: int | None = Field(None, exclude=True)


class _Message(OpenAIObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None
    # Fields of the openai client's reply objects, which callers send back whole.
    reasoning: str | None = Field(None, exclude=True)
    refusal: str = Field("", exclude=True)
    annotations: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return "\n".join(map(_text_of_part, content)) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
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


class _Function(OpenAIObject):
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


class _Tool(OpenAIObject):
    type: Literal["function"]
    function: _Function


def _as_dict(value: object) -> object:
    return value.model_dump() if isinstance(value, BaseModel) else value


def _normalized(message: JsonObject) -> JsonObject:
    return _Message.model_validate(message).model_dump(exclude_none=True)


def _checked(tool: JsonObject) -> JsonObject:
    """Templates print a tool as it is, so the caller's keys keep their order."""
    _Tool.model_validate(tool)
    return tool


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

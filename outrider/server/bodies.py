"""Request bodies. The fields of `SamplingParams` and `Chat` are passed on to those, so they are declared once."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from outrider.chat import Chat
from outrider.sampling_params import NumLogprobs, SamplingParams, clamp
from outrider.server.errors import ApiError, Json
from outrider.validation import Items, OpenAIObject

MAX_BODY_BYTES = 32 << 20
_MAX_BIAS = 100  # OpenAI's range, to which vLLM's server clamps

# These cannot change a reply.
_IGNORED = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Features that we lack, with the value that leaves each one off. Some clients always send it.
_OFF: Json = {
    "bad_words": [],
    "best_of": 1,
    "echo": False,
    "functions": [],
    "length_penalty": 1,
    "modalities": ["text"],
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, "request_too_large", f"the request is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def parse_object(data: bytes) -> Json:
    """The parser refuses invalid Unicode, and nesting beyond 200 levels."""
    check_size(len(data))
    try:
        value = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        fault = str(error).replace("line 1 column", "column")  # or it would read as a batch file's first line
        raise ApiError.invalid(f"the request is not valid UTF-8 JSON: {fault}") from None
    if not isinstance(value, dict):
        raise ApiError.invalid("the request must be a JSON object")
    return value


class _StreamOptions(OpenAIObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class _NamedSchema(OpenAIObject):
    name: str = ""
    description: str = ""
    json_schema: Json = Field(alias="schema")
    strict: bool = True  # the reply is held to the schema either way


class Body(OpenAIObject, extra="allow"):
    passed_on: ClassVar[frozenset[str]] = frozenset()

    model: str = ""

    @model_validator(mode="after")
    def _honours_every_field(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.passed_on and name not in _IGNORED and value != _OFF.get(name):
                hint = " Use structured_outputs." if name.startswith("guided_") else ""
                message = f"the field {name!r} is not supported here.{hint}"
                raise ApiError(400, "unsupported_parameter", message, name[:100])
        return self

    def fields_of(self, model: type[BaseModel]) -> Json:
        return {name: value for name, value in (self.model_extra or {}).items() if name in model.model_fields}


class GenerationBody(Body):
    passed_on = frozenset(SamplingParams.model_fields)

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Json = Field(default={"type": "text"})
    priority: int = 0
    return_token_ids: bool = False

    @property
    def only_echoes(self) -> bool:
        """Whether it asks only for the prompt back, with no new tokens."""
        return False

    def sampling(self) -> Json:
        """The fields of `SamplingParams` that the body sets."""
        fields = self.fields_of(SamplingParams)
        if constraint := self._format_constraint():
            options = fields.get("structured_outputs", {})
            if not isinstance(options, dict) or options.keys() - {"disable_any_whitespace"}:
                raise ApiError.invalid("give response_format or structured_outputs, not both", "response_format")
            fields["structured_outputs"] = options | constraint
        if isinstance(biases := fields.get("logit_bias"), dict):
            fields["logit_bias"] = {token: clamp(_MAX_BIAS, bias) for token, bias in biases.items()}
        if self.stream and fields.pop("prompt_logprobs", 0):
            raise ApiError.invalid("prompt_logprobs cannot be streamed", "prompt_logprobs")
        return fields

    def _format_constraint(self) -> Json | None:
        match self.response_format:
            case {"type": "text", **rest} if not any(rest.values()):
                return None
            case {"type": "json_object", **rest} if not any(rest.values()):
                return {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": dict()} as named}:
                return {"json": _NamedSchema.model_validate(named).json_schema}
            case {"type": "structural_tag"}:
                return {"structural_tag": self.response_format}
        raise ApiError.invalid(
            'response_format must be {"type": "text"}, {"type": "json_object"}, '
            '{"type": "json_schema", "json_schema": {"schema": {...}}} or a structural tag',
            "response_format",
        )


class ChatBody(GenerationBody):
    passed_on = GenerationBody.passed_on | frozenset(Chat.model_fields)

    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    add_special_tokens: Literal[False] = False  # the template adds them

    def sampling(self) -> Json:
        fields = super().sampling()
        if self.max_completion_tokens:
            fields["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            fields["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise ApiError.invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        return fields


class CompletionBody(GenerationBody):
    prompts: Annotated[list[Any], Field(alias="prompt")]  # each one is text or token ids
    echo: bool = False
    add_special_tokens: bool = True
    cache_salt: str | None = None

    @field_validator("prompts", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: object) -> list[Any]:
        prompts = prompt if isinstance(prompt, list) and prompt and type(prompt[0]) is not int else [prompt]
        for one in prompts:
            if not (isinstance(one, str) or (isinstance(one, list) and all(type(token) is int for token in one))):
                raise ValueError("must be text, a list of token ids, or a list of either")
        return prompts

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.fields_of(SamplingParams).get("max_tokens") == 0

    def sampling(self) -> Json:
        fields = super().sampling()
        if self.echo and "logprobs" in fields:
            fields.setdefault("prompt_logprobs", fields["logprobs"])
        return fields | {"max_tokens": 1, "min_tokens": 0} if self.only_echoes else fields


class TokenizeBody(Body):
    passed_on = frozenset(Chat.model_fields)

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[StrictInt]

"""What a caller may ask of one request. Names and defaults follow vLLM's."""

from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from outrider.request_models import Items, RequestModel, at_most

MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_BIASES = 4096
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024


def _as_list(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _as_schema(value: object) -> object:
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


class _Params(RequestModel):
    model_config = ConfigDict(allow_inf_nan=False, validate_assignment=True)


class StructuredOutputsParams(_Params):
    """A constraint on the reply. Give exactly one of the first six fields."""

    # Stored under another name because pydantic models already have a `json` method.
    json_schema: Annotated[dict[str, Any] | str | None, BeforeValidator(_as_schema)] = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool = False

    model_config = ConfigDict(serialize_by_alias=True)

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        given = (self.json_schema, self.regex, self.choice, self.grammar, self.json_object or None, self.structural_tag)
        if sum(constraint is not None for constraint in given) != 1:
            raise ValueError("give exactly one of json, regex, choice, grammar, json_object and structural_tag")
        return self


StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Bias = Annotated[float, Field(ge=-100, le=100)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class SamplingParams(_Params):
    """How to choose a reply's tokens and when to stop. `docs/configuration.md` describes each field."""

    n: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: Annotated[dict[int, Bias] | None, BeforeValidator(partial(at_most, MAX_BIASES))] = None
    seed: int | None = None
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    max_tokens: int | None = Field(default=16, ge=1)
    stop: Annotated[list[StopString], BeforeValidator(_as_list)] = Field(default=[], max_length=MAX_STOPS)
    stop_token_ids: Annotated[list[int], BeforeValidator(_as_list)] = Field(default=[], max_length=MAX_STOPS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: NumLogprobs | None = None
    prompt_logprobs: NumLogprobs | None = None
    structured_outputs: StructuredOutputsParams | None = None

    @model_validator(mode="after")
    def _limits_agree(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        return self

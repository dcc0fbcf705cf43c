"""What a caller may ask of one request. Names and defaults follow vLLM's."""

from functools import partial
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from outrider.structured_outputs import StructuredOutputsParams
from outrider.validation import Params, at_most

MAX_SAMPLES = 128
MAX_LOGPROBS = 20
ALL_LOGPROBS = -1
MAX_BIASES = 4096
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
_MIN_TEMPERATURE = 0.01
_MAX_BIAS = 1e4  # it forces or bans a token as any larger one does, and leaves the scores finite


def _as_list(value: object) -> object:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _zero_or_usable(temperature: float) -> float:
    return temperature and max(temperature, _MIN_TEMPERATURE)


def _none_if_random(seed: int | None) -> int | None:
    return None if seed == -1 else seed


def clamp(limit: float, bias: object) -> object:
    """A value that is not a number is returned as it is, for pydantic to refuse."""
    return min(max(bias, -limit), limit) if isinstance(bias, int | float) else bias


StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Bias = Annotated[float, BeforeValidator(partial(clamp, _MAX_BIAS))]
NumLogprobs = Annotated[int, Field(ge=ALL_LOGPROBS, le=MAX_LOGPROBS)]


class SamplingParams(Params):
    """How to choose a reply's tokens and when to stop. `docs/configuration.md` describes each field."""

    n: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    temperature: Annotated[float, AfterValidator(_zero_or_usable)] = Field(default=1.0, ge=0, le=100)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: Annotated[dict[int, Bias] | None, BeforeValidator(partial(at_most, MAX_BIASES))] = None
    seed: Annotated[int | None, AfterValidator(_none_if_random)] = None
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

"""Bases for the pydantic models that check a request.

pydantic reports every fault, at about a kilobyte each, so a small request could ask for gigabytes of errors.
Lists therefore stop at their first fault, and maps are counted before they are read.
"""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from outrider.errors import InvalidRequestError, OutriderError, describe_invalid

MAX_FIELDS = 256

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]


def at_most(max_keys: int, value: object) -> object:
    if isinstance(value, dict) and len(value) > max_keys:
        raise ValueError(f"{len(value)} keys are over the limit of {max_keys}")
    return value


def check_encodable(name: str, texts: list[str]) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{name} holds a lone surrogate, so it is not valid Unicode") from None


def validated[Model: BaseModel](model: type[Model], fields: object, error_type: type[OutriderError]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise error_type(describe_invalid(error)) from None


class RequestModel(BaseModel, extra="forbid", hide_input_in_errors=True):
    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, value: object) -> object:
        return at_most(MAX_FIELDS, value)


class Params(RequestModel):
    model_config = ConfigDict(allow_inf_nan=False, validate_assignment=True)


class OpenAIObject(RequestModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        """The openai client writes every field that it knows, used or not."""
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

"""The constraint that a caller may put on a reply."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from outrider.request_models import Items, Params


def _as_schema(value: object) -> object:
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


class StructuredOutputsParams(Params):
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

"""The constraint that a caller may put on a reply."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from outrider.class_schemas import ClassSchema
from outrider.validation import Items, Params


def _as_schema(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return ClassSchema.of(value)
    return value if isinstance(value, ClassSchema) else validate(value)


class StructuredOutputsParams(Params, serialize_by_alias=True):
    """A constraint on the reply. Give exactly one of the first six fields."""

    # Stored under another name because pydantic models already have a `json` method.
    json_schema: Annotated[dict[str, Any] | str | None, WrapValidator(_as_schema)] = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool = False

    @property
    def answer_class(self) -> type[BaseModel] | None:
        """The class that was given as `json`. With tools, its schema has become the last option of a structural tag."""
        match self.json_schema or self.structural_tag:
            case (ClassSchema() as schema) | {
                "format": {"type": "or", "elements": [_, {"json_schema": ClassSchema() as schema}]}
            }:
                return schema.model
        return None

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        given = (self.json_schema, self.regex, self.choice, self.grammar, self.json_object or None, self.structural_tag)
        if sum(constraint is not None for constraint in given) != 1:
            raise ValueError("give exactly one of json, regex, choice, grammar, json_object and structural_tag")
        return self

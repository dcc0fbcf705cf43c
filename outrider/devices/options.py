"""Checks a family's own options."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from outrider.errors import ConfigError, describe_invalid
from outrider.models.checkpoint import ModelSpec


class DeviceOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        try:
            return cls(**spec.device_options)
        except ValidationError as error:
            raise ConfigError(f"device_options for {spec.device}: {describe_invalid(error)}") from None

"""The errors that Outrider raises, and their form on the wire."""

from typing import TYPE_CHECKING, Literal

import msgspec

if TYPE_CHECKING:
    from pydantic import ValidationError


class OutriderError(Exception):
    """Base of every error that Outrider raises on purpose."""


class ConfigError(OutriderError, ValueError):
    """A model cannot be served as configured."""


class InvalidRequestError(OutriderError, ValueError):
    """A request was refused before any work was done on it."""


class PromptTooLongError(InvalidRequestError):
    """A prompt leaves no room for a reply in the model's context."""


class InvalidReplyError(OutriderError):
    """A finished reply does not meet its structured-output constraint."""


class OverloadedError(OutriderError):
    """The queue is full. The same request may succeed later."""


class ServiceError(OutriderError, RuntimeError):
    """The service failed, or is gone."""


class RankLostError(ServiceError):
    """One tensor-parallel rank failed, so all of them have to be replaced."""


FailureKind = Literal["config", "invalid_request", "invalid_reply", "overloaded", "service"]

_ERROR_OF_KIND: dict[FailureKind, type[OutriderError]] = {
    "config": ConfigError,
    "invalid_request": InvalidRequestError,
    "invalid_reply": InvalidReplyError,
    "overloaded": OverloadedError,
    "service": ServiceError,
}


class Failure(msgspec.Struct, frozen=True):
    """An error as data, so that it can cross processes and sit in an output."""

    kind: FailureKind
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        for kind, error_type in _ERROR_OF_KIND.items():
            if isinstance(error, error_type):
                return cls(kind, str(error))
        return cls("service", f"{type(error).__name__}: {error}")

    def to_error(self) -> OutriderError:
        return _ERROR_OF_KIND[self.kind](self.message)


def describe_invalid(error: "ValidationError") -> str:
    """One line that names the first few fields at fault, without echoing their values."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}".removeprefix(": ")
        for fault in error.errors(include_url=False, include_input=False)[:3]
    )

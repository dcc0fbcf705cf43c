"""Errors in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError

from outrider.errors import Failure, FailureKind, OutriderError, PromptTooLongError, ServiceError, describe_invalid

Json = dict[str, Any]

_STATUS_OF_KIND: dict[FailureKind, int] = {
    "config": 500,
    "invalid_request": 400,
    "invalid_reply": 422,
    "overloaded": 429,
    "service": 503,
}
_MAX_MESSAGE_LENGTH = 2000  # a message may quote the request


class ApiError(OutriderError):
    """`reply` is what had been generated, when that is worth keeping."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, reply: Json | None = None
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.status, self.code, self.param, self.reply = status, code, param, reply

    @classmethod
    def invalid(cls, message: str, param: str | None = None) -> "ApiError":
        return cls(400, "invalid_request", message, param)

    @classmethod
    def of_failure(cls, failure: Failure, reply: Json | None = None) -> "ApiError":
        return cls(_STATUS_OF_KIND[failure.kind], failure.kind, failure.message, reply=reply)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            location = error.errors(include_input=False)[0]["loc"]
            return cls.invalid(describe_invalid(error), str(location[0]) if location else None)
        if isinstance(error, PromptTooLongError):
            return cls(400, "context_length_exceeded", str(error))
        if isinstance(error, OutriderError):
            return cls.of_failure(Failure.of(error))
        return cls(500, "internal_error", f"the request failed with an unexpected {type(error).__name__}")

    def body(self) -> Json:
        client_fault = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else client_fault
        error: Json = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error | {"reply": self.reply} if self.reply else error}


def check_roles(missing: list[str]) -> None:
    if missing:
        raise ServiceError(f"the service has no {' or '.join(missing)}")

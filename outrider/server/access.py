"""Who may use the server."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.server.errors import ApiError
from outrider.server.responses import error_response

_LOOPBACK = re.compile(r"(https?://)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class AccessControl:
    """With a key, a request must carry it. Without one, it must not come from a web page on another site."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] not in ("/health", "/health/live")
        refusal = self._refusal(Headers(scope=scope)) if is_guarded else None
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._key):
                return ApiError(401, "invalid_api_key", "send the server's key as `Authorization: Bearer KEY`")
        elif not all(_LOOPBACK.fullmatch(headers.get(name, "localhost")) for name in ("host", "origin")):
            return ApiError(403, "not_local", "a server without an API key takes only a loopback Host and Origin")
        return None

"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from outrider.client.handle import Handle
from outrider.errors import OutriderError
from outrider.server.access import AccessControl
from outrider.server.bodies import Body, check_size, parse_object
from outrider.server.endpoints import HANDLERS, detokenize, tokenize
from outrider.server.errors import ApiError, Json, check_roles
from outrider.server.handler import parse_body
from outrider.server.metrics import STATUS_TIMEOUT_SECONDS, Metrics
from outrider.server.responses import HandlerResponse, error_response, json_response


def create_app(handle: Handle, api_key: str | None = None, honours_priority: bool = False) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(AccessControl, api_key=api_key)
    for kind in (OutriderError, ValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    metrics = Metrics(handle)
    model = {
        "id": handle.info.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "outrider",
        "max_model_len": handle.info.model_info.max_model_len,
    }

    def generate(path: str, fields: Json) -> Response:
        handler = HANDLERS[path](handle, fields, {})
        if handler.body.priority < 0 and not honours_priority:
            message = "a priority below 0 goes ahead of other clients, which needs --scheduling-policy priority"
            raise ApiError.invalid(message, "priority")
        return HandlerResponse(handler, metrics.observe)

    for path in HANDLERS:
        app.add_route(path, _post_endpoint(partial(generate, path)), ["POST"])
    app.add_route("/tokenize", _post_endpoint(lambda fields: json_response(tokenize(handle, fields))), ["POST"])
    app.add_route("/detokenize", _post_endpoint(lambda fields: json_response(detokenize(handle, fields))), ["POST"])

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        parse_body(Body, handle, {"model": name})
        return json_response(model)

    # These wait for the scheduler, so they are plain functions, which FastAPI runs on threads.

    @app.get("/health")
    def health() -> Response:
        check_roles(_missing_roles(handle))
        return json_response({"status": "ok"})

    @app.get("/health/live")
    def liveness() -> Response:
        return json_response({"missing": _missing_roles(handle)})

    @app.get("/metrics")
    def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _missing_roles(handle: Handle) -> list[str]:
    try:
        return handle.status(STATUS_TIMEOUT_SECONDS)["missing"]
    except OutriderError:  # the cause can name nodes and paths, and these routes need no key
        raise ApiError(503, "service", "the service does not answer") from None


def _post_endpoint(respond: Callable[[Json], Response]) -> Callable[[Request], Awaitable[Response]]:
    """Parsing, templating and tokenizing run on a thread, so that a large request does not stall the streams."""

    async def endpoint(request: Request) -> Response:
        check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        async for part in request.stream():
            data += part
            check_size(len(data))
        return await asyncio.to_thread(lambda: respond(parse_object(bytes(data))))

    return endpoint


async def _on_error(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, "invalid_route", f"{error.detail}: no route has this method and path")
    return error_response(ApiError.of(error))

"""Sends replies over ASGI, and cancels a request whose client has left."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider.errors import OutriderError
from outrider.server.errors import ApiError, Json
from outrider.server.handler import RequestHandler

logger = logging.getLogger("outrider")

MAX_UNREAD_BYTES = 8 << 20  # of one stream
_PLAIN_WORDS = re.compile(r"(?:(?:[A-Za-z',-]+|\d{1,3})(?: |$))+")
_HEADERS_OF_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or else nginx holds chunks back
]

_encode = msgspec.json.Encoder().encode


def json_response(body: Json, status: int = 200) -> Response:
    return Response(_encode(body), status, _HEADERS_OF_STATUS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(_public_body(error), error.status)


def _public_body(error: ApiError) -> Json:
    """The cause of a service's failure can name processes, addresses and paths, so only the log gets it."""
    if error.code not in ("service", "config") or _PLAIN_WORDS.fullmatch(str(error)):
        return error.body()
    logger.error("a request failed: %s", error)
    summary = str(error).partition(":")[0]
    summary = summary if _PLAIN_WORDS.fullmatch(summary) else "the service failed"
    return ApiError(error.status, error.code, f"{summary}; the server's log has the cause").body()


class HandlerResponse(Response):
    """Runs the request inside the response, so that a disconnect at any moment cancels it, streamed or not."""

    def __init__(self, handler: RequestHandler, on_end: Callable[[RequestHandler], None]) -> None:
        super().__init__()
        self._handler = handler
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._handler.body.stream else self._reply(scope, receive, send)
        sending = asyncio.ensure_future(work)
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can follow
        try:
            await asyncio.wait((sending, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            disconnect.cancel()
            self._on_end(self._handler)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(await self._handler.reply())(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async with aclosing(self._handler.chunks()) as chunks:
            # A full queue or a grammar that does not compile raises here, in time for a proper status.
            buffer = _SendBuffer(await anext(chunks))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(buffer.fill(chunks))
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                while data := await buffer.take():
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


class _SendBuffer:
    """The events that a client has yet to be sent. The engine waits for no reader, so this must be bounded."""

    def __init__(self, first: Json) -> None:
        self._data = bytearray()
        self._has_data = asyncio.Event()
        self._is_complete = False
        self._add(first)

    async def fill(self, chunks: AsyncGenerator[Json]) -> None:
        try:
            async with aclosing(chunks):  # which cancels the request
                async for chunk in chunks:
                    await asyncio.sleep(0)  # so that a burst of chunks cannot outrun a client that does read
                    if len(self._data) > MAX_UNREAD_BYTES:
                        message = f"the client left over {MAX_UNREAD_BYTES >> 20} MiB of the stream unread"
                        raise ApiError(408, "stream_unread", message)
                    self._add(chunk)
        except OutriderError as error:
            self._add(_public_body(ApiError.of(error)))
        self._is_complete = True
        self._has_data.set()

    async def take(self) -> bytes:
        """Empty at the stream's end."""
        if not self._is_complete:
            await self._has_data.wait()
        self._has_data.clear()
        data, self._data = bytes(self._data), bytearray()
        return data

    def _add(self, event: Json) -> None:
        self._data += b"data: %b\n\n" % _encode(event)
        self._has_data.set()

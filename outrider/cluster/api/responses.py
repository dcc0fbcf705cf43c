"""Sends replies over ASGI, and cancels a request whose client has left."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider.cluster.api.errors import ApiError, Json
from outrider.cluster.api.exchange import Exchange
from outrider.errors import OutriderError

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
    return json_response(error.body(), error.status)


class ExchangeResponse(Response):
    """Runs the exchange as it is sent, so that one rule covers a disconnect at any moment, streamed or not."""

    def __init__(self, exchange: Exchange, on_end: Callable[[Exchange], None]) -> None:
        super().__init__()
        self._exchange = exchange
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._exchange.body.stream else self._reply(scope, receive, send)
        answering = asyncio.ensure_future(work)
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can follow
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            self._on_end(self._exchange)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(await self._exchange.reply())(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def send_event(data: bytes, has_more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": has_more})

        async with aclosing(self._exchange.chunks()) as chunks:
            # A full queue or a grammar that does not compile raises here, in time for a proper status.
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send_event(_encode(first))
            try:
                async for chunk in chunks:
                    await send_event(_encode(chunk))
            except OutriderError as error:
                await send_event(_encode(ApiError.of(error).body()))
        await send_event(b"[DONE]", has_more=False)

"""Keeps the engine full of a job's lines, and reports how each one ended."""

import asyncio
import functools
import logging
from collections.abc import Callable, Iterable

from outrider.batch.lines import CustomId, Line, identify, request_of
from outrider.client.handle import Handle
from outrider.server.endpoints import HANDLERS
from outrider.server.errors import ApiError, Json, check_roles
from outrider.server.handler import RequestHandler

logger = logging.getLogger("outrider")

_MIN_WINDOW = 64  # choices in flight
_MAX_ATTEMPTS = 3
_RETRY_SECONDS = 1.0

Report = Callable[[Line, CustomId | None, Json | ApiError], None]


class Runner:
    def __init__(self, handle: Handle, defaults: Json, report: Report, tick: Callable[[], None]) -> None:
        self._handle = handle
        self._defaults = defaults
        self._report = report
        self._tick = tick
        # As many wait as run, so a freed slot never waits for the next line.
        self._room = max(2 * handle.info.config["max_num_seqs"], _MIN_WINDOW)
        self._has_room = asyncio.Event()

    async def run(self, lines: Iterable[Line]) -> None:
        try:
            async with asyncio.TaskGroup() as background:
                ticking = background.create_task(self._keep_ticking())
                async with asyncio.TaskGroup() as running:
                    for line in lines:
                        running.create_task(self._answer(line))
                        await asyncio.sleep(0)  # the task takes its room
                        while self._room <= 0:
                            self._has_room.clear()
                            await self._has_room.wait()
                ticking.cancel()
        except ExceptionGroup as group:
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._tick()

    async def _answer(self, line: Line) -> None:
        custom_id = None
        try:
            custom_id, fields = identify(line)
            path, body = request_of(fields)
            prepare = functools.partial(HANDLERS[path], self._handle, body, self._defaults)
            exchange = prepare()
        except Exception as error:
            refusal = ApiError.of(error)
            if refusal.status == 500:
                logger.exception("line %d could not be prepared", line.number)
            self._report(line, custom_id, refusal)
            return
        self._room -= exchange.num_choices
        result = await self._reply(exchange, prepare)
        self._report(line, custom_id, result)
        self._room += exchange.num_choices
        self._has_room.set()

    async def _reply(self, exchange: RequestHandler, prepare_again: Callable[[], RequestHandler]) -> Json | ApiError:
        """A row is final, so a full queue or a lost service, which are not the line's fault, must not become one."""
        num_failures = 0
        while True:
            try:
                return await exchange.reply()
            except ApiError as error:
                if error.code == "service":
                    status = await asyncio.to_thread(self._handle.status)  # raises if the service is gone
                    check_roles(status["missing"])
                    num_failures += 1
                if error.code not in ("service", "overloaded") or num_failures == _MAX_ATTEMPTS:
                    return error
            await asyncio.sleep(_RETRY_SECONDS)
            exchange = prepare_again()

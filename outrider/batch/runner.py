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
        # Twice what can run, so that the scheduler always has requests waiting.
        self._free_slots = max(2 * handle.info.config["max_num_seqs"], _MIN_WINDOW)
        self._slot_freed = asyncio.Event()

    async def run(self, lines: Iterable[Line]) -> None:
        try:
            async with asyncio.TaskGroup() as background:
                ticking = background.create_task(self._keep_ticking())
                async with asyncio.TaskGroup() as running:
                    for line in lines:
                        running.create_task(self._run_line(line))
                        await asyncio.sleep(0)  # lets the task take its slots
                        while self._free_slots <= 0:
                            self._slot_freed.clear()
                            await self._slot_freed.wait()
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

    async def _run_line(self, line: Line) -> None:
        custom_id = None
        try:
            custom_id, fields = identify(line)
            path, body = request_of(fields)
            prepare = functools.partial(HANDLERS[path], self._handle, body, self._defaults)
            handler = prepare()
        except Exception as error:
            refusal = ApiError.of(error)
            if refusal.status == 500:
                logger.exception("line %d could not be prepared", line.number)
            self._report(line, custom_id, refusal)
            return
        self._free_slots -= handler.num_choices
        reply = await self._reply(handler, prepare)
        self._report(line, custom_id, reply)
        self._free_slots += handler.num_choices
        self._slot_freed.set()

    async def _reply(self, handler: RequestHandler, prepare_again: Callable[[], RequestHandler]) -> Json | ApiError:
        """A result is final, so a full queue or a lost service, which are not the line's fault, must not become one."""
        num_failures = 0
        while True:
            try:
                return await handler.reply()
            except ApiError as error:
                if error.code == "service":
                    status = await asyncio.to_thread(self._handle.status)  # raises if the service is gone
                    check_roles(status["missing"])
                    num_failures += 1
                if error.code not in ("service", "overloaded") or num_failures == _MAX_ATTEMPTS:
                    return error
            await asyncio.sleep(_RETRY_SECONDS)
            handler = prepare_again()

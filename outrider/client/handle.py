"""The handle that `LLM` and `connect` give."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from tokenizers import Tokenizer
from tqdm.auto import tqdm

from outrider.chat import Chat
from outrider.client.connection import Connect, Connection
from outrider.client.input_processor import InputProcessor, Prompt
from outrider.client.prepared_request import PreparedRequest
from outrider.client.router import ResponseRouter
from outrider.client.submitter import Arrival, Submitter
from outrider.errors import Failure, InvalidRequestError, ServiceError
from outrider.outputs import Delta, RequestOutput
from outrider.protocol import messages as m
from outrider.sampling_params import SamplingParams
from outrider.validation import validated

logger = logging.getLogger("outrider")

Params = SamplingParams | Sequence[SamplingParams] | None
Messages = Sequence[Any]


class Handle:
    """Safe to use from several threads and event loops, and to pass into Ray tasks and actors."""

    def __init__(self, connect: Connect) -> None:
        self._router = ResponseRouter()
        self._connection = connect(self._router)
        self._finalizer = weakref.finalize(self, _close, self._connection, self._router)
        self.info = self._connection.info
        self.input_processor = InputProcessor(self.info)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (self._connection.reconnector(),)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels this handle's requests. It stops the service too, if it started one without a name."""
        self._finalizer()

    def get_tokenizer(self) -> Tokenizer:
        return self.input_processor.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json asks for. A call without parameters uses these."""
        return self.input_processor.default_params()

    def status(self, timeout: float | None = 60) -> dict[str, Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._check_open()
            reply: Future[m.Progress | m.StatusReply] = Future()
            id_ = self._router.expect(reply.set_result)
            try:
                self._connection.send(m.StatusQuery(id_))
                event = reply.result(deadline and deadline - time.monotonic())
            except TimeoutError:
                raise ServiceError(f"the scheduler did not answer within {timeout} s") from None
            finally:
                self._router.drop(id_)
            if isinstance(event, m.StatusReply):
                return {"model": self.info.model_name, **event.status}
            if event.failure and event.failure not in m.RETRYABLE:
                raise event.failure.to_error()

    # Whole replies

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] = 0,
    ) -> list[RequestOutput]:
        """An invalid prompt raises before any work starts. A request that fails later has an `error`."""
        requests = self._prepare_all(prompts, sampling_params, priority)
        num_tokens = 0
        with _Bar(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm, miniters=0) as bar:
            for index, delta in self.run(requests):
                num_tokens += len(delta.token_ids)
                if use_tqdm:
                    rate = num_tokens / max(bar.format_dict["elapsed"], 1e-6)
                    bar.set_postfix_str(f"{rate:.1f} tokens/s", refresh=False)
                    bar.update(int(requests[index].output.finished))
        return _outputs(requests)

    async def agenerate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, priority: int | Sequence[int] = 0
    ) -> list[RequestOutput]:
        requests = await asyncio.to_thread(self._prepare_all, prompts, sampling_params, priority)
        async for _ in self.arun(requests):
            pass
        return _outputs(requests)

    def chat(
        self, messages: Messages, sampling_params: Params = None, *, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]:
        """`messages` is one conversation or a list of them. `options` are the other fields of `Chat`."""
        return self.generate(_chats(messages, options), sampling_params, use_tqdm=use_tqdm)

    async def achat(self, messages: Messages, sampling_params: Params = None, **options: Any) -> list[RequestOutput]:
        return await self.agenerate(_chats(messages, options), sampling_params)

    # Streamed replies. Leaving one cancels its requests.

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Generator[Delta]:
        """A reply that breaks its constraint ends in a delta with an `error`. Any other failure raises."""
        with contextlib.closing(self.run([self.input_processor.prepare(prompt, sampling_params)])) as deltas:
            for _, delta in deltas:
                yield _unless_failed(delta)

    async def astream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> AsyncGenerator[Delta]:
        request = await asyncio.to_thread(self.input_processor.prepare, prompt, sampling_params)
        async with contextlib.aclosing(self.arun([request])) as deltas:
            async for _, delta in deltas:
                yield _unless_failed(delta)

    def run(self, requests: Sequence[PreparedRequest]) -> Generator[tuple[int, Delta]]:
        """The deltas of prepared requests, each with its request's index. Failures come as deltas too."""
        self._check_open()
        arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        with Submitter(requests, self._connection, self._router, arrivals.put) as submitter:
            while submitter.is_running:
                yield from submitter.on_arrival(arrivals.get())

    async def arun(self, requests: Sequence[PreparedRequest]) -> AsyncGenerator[tuple[int, Delta]]:
        self._check_open()
        arrivals: asyncio.Queue[Arrival] = asyncio.Queue()
        notify = functools.partial(_put_from_thread, asyncio.get_running_loop(), arrivals)
        with Submitter(requests, self._connection, self._router, notify) as submitter:
            while submitter.is_running:
                for item in submitter.on_arrival(await arrivals.get()):
                    yield item

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise ServiceError("this handle is closed")

    def _prepare_all(self, prompts: Any, params: Any, priority: Any) -> list[PreparedRequest]:
        if isinstance(prompts, str | Mapping | Chat):
            prompts = [prompts]
        prompts = list(prompts)
        params, priority = _each("sampling_params", params, prompts), _each("priority", priority, prompts)
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self.input_processor.prepare(prompt, params[index], priority[index]))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        return requests


def _close(connection: Connection, router: ResponseRouter) -> None:
    if router.is_waiting():
        connection.send(m.Cancel(None))
    connection.close()
    router.on_failure(Failure("service", "the handle was closed"))


def _put_from_thread(loop: asyncio.AbstractEventLoop, arrivals: asyncio.Queue[Arrival], arrival: Arrival) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody listens
        loop.call_soon_threadsafe(arrivals.put_nowait, arrival)


def _each(name: str, value: Any, prompts: list[Any]) -> Sequence[Any]:
    if not isinstance(value, Sequence):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise InvalidRequestError(f"{name} has {len(value)} entries for {len(prompts)} prompts")
    return value


def _chats(messages: Messages, options: dict[str, Any]) -> list[Chat]:
    conversations = messages if messages and isinstance(messages[0], list) else [messages]
    return [validated(Chat, {"messages": each, **options}, InvalidRequestError) for each in conversations]


def _unless_failed(delta: Delta) -> Delta:
    if delta.error and delta.error.kind != "invalid_reply":
        raise delta.error.to_error()
    return delta


def _outputs(requests: list[PreparedRequest]) -> list[RequestOutput]:
    """A failure raises only if no request gave a token, so that no finished work is lost."""
    samples = [sample for request in requests for sample in request.output.outputs]
    if errors := [sample.error for sample in samples if sample.error]:
        if not any(sample.token_ids for sample in samples):
            raise errors[0].to_error()
        logger.warning(
            "%d of %d replies ended with an error. The first: %s", len(errors), len(samples), errors[0].message
        )
    return [request.output for request in requests]


class _Bar(tqdm):
    """Has its own lock, because tqdm's starts a process that lives as long as this one."""


_Bar.set_lock(threading.RLock())

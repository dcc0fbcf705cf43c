"""What can be timed. Each gives a request's stream chunks and its Prometheus metrics."""

import json
import uuid
from collections.abc import AsyncIterator
from typing import Protocol

import aiohttp

from outrider.batch.request_file import TaskRequest
from outrider.client.handle import Handle
from outrider.errors import ServiceError
from outrider.server.endpoints import HANDLERS
from outrider.server.errors import ApiError, Json
from outrider.server.metrics import Metrics

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Target(Protocol):
    async def prepare(self, sample: TaskRequest) -> str:
        """Returns the model's name."""

    def stream(self, job: TaskRequest) -> AsyncIterator[Json]:
        """No request may hit the prefix cache."""

    async def metrics(self) -> str: ...


class HandleTarget:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    async def prepare(self, sample: TaskRequest) -> str:
        return self._handle.info.model_name

    async def stream(self, job: TaskRequest) -> AsyncIterator[Json]:
        body = job.body | _STREAMED | {"model": "", "cache_salt": uuid.uuid4().hex}
        try:
            async for chunk in HANDLERS[job.path](self._handle, body, {}).chunks():
                yield chunk
        except ApiError as error:
            raise ServiceError(str(error)) from None

    async def metrics(self) -> str:
        return Metrics(self._handle).render().decode()


class ServerTarget:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._root = url.rstrip("/").removesuffix("/v1")
        self._fields: Json = {}

    async def prepare(self, sample: TaskRequest) -> str:
        """Servers turn their caches off by different fields, and some refuse those that they do not know."""
        async with self._session.get(f"{self._root}/v1/models", raise_for_status=True) as response:
            self._fields["model"] = (await response.json())["data"][0]["id"]
        for field in ({"cache_salt": "probe"}, {"cache_prompt": False}):
            body = sample.body | self._fields | field
            async with self._session.post(self._root + sample.path, json=body) as response:
                if response.ok:
                    self._fields |= field
        return self._fields["model"]

    async def stream(self, job: TaskRequest) -> AsyncIterator[Json]:
        body = job.body | _STREAMED | self._fields
        if "cache_salt" in self._fields:
            body["cache_salt"] = uuid.uuid4().hex
        try:
            async with self._session.post(self._root + job.path, json=body) as response:
                if not response.ok:
                    raise ServiceError(f"status {response.status}: {(await response.text())[:500]!r}")
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        chunk = json.loads(data)
                        if "error" in chunk:
                            raise ServiceError(repr(chunk["error"])[:500])
                        yield chunk
        except aiohttp.ClientError as error:  # one broken connection must not cost the run its other figures
            raise ServiceError(f"the connection failed: {error}") from None

    async def metrics(self) -> str:
        async with self._session.get(f"{self._root}/metrics") as response:
            return await response.text() if response.ok else ""

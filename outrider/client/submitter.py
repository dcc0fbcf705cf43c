"""Submits a list of requests a window at a time, and submits them again if the scheduler is lost."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from outrider.client.connection import Connection
from outrider.client.prepared_request import PreparedRequest
from outrider.client.router import ResponseRouter
from outrider.outputs import Delta
from outrider.protocol import messages as m

_MAX_SUBMITTED = 1024  # enough to keep a service full, and far below its queue's limit
_MAX_SUBMITTED_BYTES = 1 << 27
_MAX_RESUBMITS = 8  # without a new token; the request itself may be what kills the scheduler

Arrival = tuple[m.Progress, float]  # with the time at which it came


@dataclass
class _Sample:
    request_index: int
    sample_index: int
    tokens: list[int] = field(default_factory=list)
    num_resubmits: int = 0


@dataclass(eq=False, repr=False)
class Submitter:
    """It never blocks, so the sync and async interfaces share it. Leaving it cancels what is still running.

    `notify` gets each arrival on the connection's thread, and the caller passes it on to `on_arrival`.
    """

    requests: Sequence[PreparedRequest]
    connection: Connection
    router: ResponseRouter
    notify: Callable[[Arrival], None]

    def __post_init__(self) -> None:
        self._unsent = deque(enumerate(self.requests))
        self._running: dict[int, _Sample] = {}  # by id
        self._running_bytes = 0

    def __enter__(self) -> "Submitter":
        self._submit_more()
        return self

    def __exit__(self, *_: object) -> None:
        if self._running:
            for id_ in self._running:
                self.router.drop(id_)
            self.connection.send(m.Cancel(list(self._running)))

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def on_arrival(self, arrival: Arrival) -> Iterator[tuple[int, Delta]]:
        """Gives the request's index and its delta, or nothing if the sample had to be submitted again."""
        progress, when = arrival
        sample = self._running[progress.id]
        request = self.requests[sample.request_index]
        if progress.tokens:
            sample.tokens += progress.tokens
            sample.num_resubmits = 0
        if progress.finish_reason:
            del self._running[progress.id]
            self._running_bytes -= request.spec_bytes
            if progress.failure in m.RETRYABLE:
                self.connection.send(m.Cancel([progress.id]))  # the old copy may yet reach the new scheduler
                if sample.num_resubmits < _MAX_RESUBMITS:
                    sample.num_resubmits += 1
                    self.connection.send(m.Submit([self._register(sample)]))
                    return
            self._submit_more()
        yield sample.request_index, request.on_progress(sample.sample_index, progress, when)

    def _submit_more(self) -> None:
        specs = []
        while self._unsent and len(self._running) < _MAX_SUBMITTED and self._running_bytes < _MAX_SUBMITTED_BYTES:
            request_index, request = self._unsent.popleft()
            request.start()
            specs += [self._register(_Sample(request_index, index)) for index in range(len(request.specs))]
        if specs:
            self.connection.send(m.Submit(specs))

    def _register(self, sample: _Sample) -> m.RequestSpec:
        notify, request = self.notify, self.requests[sample.request_index]
        id_ = self.router.expect(lambda event: notify((event, time.perf_counter())))  # type: ignore[arg-type]
        self._running[id_] = sample
        self._running_bytes += request.spec_bytes
        return msgspec.structs.replace(request.specs[sample.sample_index], id=id_, reply=sample.tokens.copy())

"""Runs a list of requests. It never waits, so the sync and async interfaces share it."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from outrider.client.connection import Connection
from outrider.client.generation import Generation
from outrider.client.router import ResponseRouter
from outrider.outputs import Delta
from outrider.protocol import messages as m

_MAX_SUBMITTED = 1024  # enough to keep a service full, and far below its queue's limit
_MAX_SUBMITTED_BYTES = 1 << 27
_MAX_RESUBMITS = 8  # without a new token; the request itself may be what kills the scheduler

Arrival = tuple[m.Progress, float]


@dataclass
class _Sample:
    request: int
    index: int
    tokens: list[int] = field(default_factory=list)
    num_resubmits: int = 0


class Call:
    """`notify` gets each arrival on the connection's thread, and the caller passes it on to `absorb`."""

    def __init__(
        self,
        generations: Sequence[Generation],
        connection: Connection,
        router: ResponseRouter,
        notify: Callable[[Arrival], None],
    ) -> None:
        self._generations = generations
        self._connection = connection
        self._router = router
        self._notify = notify
        self._unsent = deque(range(len(generations)))
        self._running: dict[int, _Sample] = {}  # by id
        self._running_bytes = 0

    def __enter__(self) -> "Call":
        self._submit_more()
        return self

    def __exit__(self, *_: object) -> None:
        if self._running:
            for id_ in self._running:
                self._router.drop(id_)
            self._connection.send(m.Cancel(list(self._running)))

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def absorb(self, arrival: Arrival) -> Iterator[tuple[int, Delta]]:
        """Gives the request's index and its delta, or nothing if the sample had to be submitted again."""
        progress, when = arrival
        sample = self._running[progress.id]
        if progress.tokens:
            sample.tokens += progress.tokens
            sample.num_resubmits = 0
        if progress.finish_reason:
            del self._running[progress.id]
            self._running_bytes -= self._generations[sample.request].spec_bytes
            if progress.failure in m.RETRYABLE:
                self._connection.send(m.Cancel([progress.id]))  # it may have been on its way, and reach the new one
                if sample.num_resubmits < _MAX_RESUBMITS:
                    sample.num_resubmits += 1
                    self._connection.send(m.Submit([self._register(sample)]))
                    return
            self._submit_more()
        yield sample.request, self._generations[sample.request].absorb(sample.index, progress, when)

    def _submit_more(self) -> None:
        specs = []
        while self._unsent and len(self._running) < _MAX_SUBMITTED and self._running_bytes < _MAX_SUBMITTED_BYTES:
            request = self._unsent.popleft()
            self._generations[request].start()
            specs += [self._register(_Sample(request, index)) for index in range(len(self._generations[request].specs))]
        if specs:
            self._connection.send(m.Submit(specs))

    def _register(self, sample: _Sample) -> m.RequestSpec:
        notify = self._notify
        id_ = self._router.expect(lambda event: notify((event, time.perf_counter())))  # type: ignore[arg-type]
        self._running[id_] = sample
        self._running_bytes += self._generations[sample.request].spec_bytes
        spec = self._generations[sample.request].specs[sample.index]
        return msgspec.structs.replace(spec, id=id_, reply=sample.tokens.copy())

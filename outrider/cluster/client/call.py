"""Runs a list of requests. It never waits, so the sync and async interfaces share it."""

import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from outrider.cluster.client.generation import Generation
from outrider.cluster.client.switchboard import Switchboard
from outrider.cluster.service.connection import Connection
from outrider.outputs import Delta
from outrider.sched import messages as m

_MAX_SUBMITTED = 1024  # enough to keep a service full, and far below its queue's limit

Arrival = tuple[m.Progress, float]


class Call:
    """`notify` gets each arrival on the connection's thread, and the caller passes it on to `absorb`."""

    def __init__(
        self,
        generations: Sequence[Generation],
        connection: Connection,
        switchboard: Switchboard,
        notify: Callable[[Arrival], None],
    ) -> None:
        self._generations = generations
        self._connection = connection
        self._switchboard = switchboard
        self._notify = notify
        self._unsent = deque(range(len(generations)))
        self._running: dict[int, tuple[int, int]] = {}  # request and sample index, by id

    def __enter__(self) -> "Call":
        self._submit_more()
        return self

    def __exit__(self, *_: object) -> None:
        if self._running:
            for id_ in self._running:
                self._switchboard.drop(id_)
            self._connection.send(m.Cancel(list(self._running)))

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def absorb(self, arrival: Arrival) -> tuple[int, Delta]:
        progress, when = arrival
        request, sample = self._running[progress.id]
        if progress.finish_reason:
            del self._running[progress.id]
            self._submit_more()
        return request, self._generations[request].absorb(sample, progress, when)

    def _submit_more(self) -> None:
        specs, notify = [], self._notify
        while self._unsent and len(self._running) < _MAX_SUBMITTED:
            request = self._unsent.popleft()
            self._generations[request].start()
            for sample, spec in enumerate(self._generations[request].specs):
                id_ = self._switchboard.expect(lambda event: notify((event, time.perf_counter())))  # type: ignore[arg-type]
                self._running[id_] = request, sample
                specs.append(msgspec.structs.replace(spec, id=id_))
        if specs:
            self._connection.send(m.Submit(specs))

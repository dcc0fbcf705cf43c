"""Routes a connection's events to whoever waits for them."""

import itertools
from collections.abc import Callable

from outrider.errors import Failure
from outrider.protocol import messages as m

Sink = Callable[[m.Progress | m.StatusReply], None]


class ResponseRouter:
    """Every id that is expected gets one last event, whatever becomes of the service.

    A connection calls it on its own thread, so a sink must not wait. It takes no lock, because the finalizer of an
    abandoned generator may call it at any moment.
    """

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._sinks: dict[int, Sink] = {}

    def expect(self, sink: Sink) -> int:
        id_ = next(self._ids)
        self._sinks[id_] = sink
        return id_

    def drop(self, id_: int) -> None:
        self._sinks.pop(id_, None)

    def is_waiting(self) -> bool:
        return bool(self._sinks)

    def on_events(self, events: list[m.Event]) -> None:
        for event in events:
            if isinstance(event, m.Interrupted):
                self.on_failure(event.failure)
                continue
            is_last = isinstance(event, m.StatusReply) or event.finish_reason
            if sink := self._sinks.pop(event.id, None) if is_last else self._sinks.get(event.id):
                sink(event)

    def on_failure(self, failure: Failure) -> None:
        """Nothing that was sent so far will be answered."""
        self.on_events([m.Progress(id_, finish_reason="error", failure=failure) for id_ in list(self._sinks)])

"""All roles on a thread of the caller's process."""

import socket
from concurrent.futures import Future

from outrider.actors.host import Host
from outrider.client.connection import Connect
from outrider.client.router import ResponseRouter
from outrider.cluster.plan import Plan
from outrider.errors import Failure
from outrider.protocol import messages as m


class LocalConnection:
    def __init__(self, plan: Plan, router: ResponseRouter) -> None:
        self._router = router
        self._serving: Future[m.Serving] = Future()
        self._failure: Failure | None = None
        self._host = Host(plan.roles, incarnation=0, node=socket.gethostname(), forward=self._receive)
        self._host.start()
        try:
            self.info = plan.info(self._serving.result())
        except Exception:
            self.close()
            raise

    def send(self, message: m.Message) -> None:
        if self._failure:
            self._router.on_failure(self._failure)
        else:
            self._host.deliver(m.encode(m.Envelope("caller", 0, m.SCHEDULER, message)))

    def close(self) -> None:
        self._host.stop()

    def reconnector(self) -> Connect:
        raise TypeError("a handle with placement='local' cannot leave its process")

    def _receive(self, _to: str, data: bytes) -> None:
        match message := m.decode_envelope(data).message:
            case m.ToClient(_, events):
                self._router.on_events(events)
            case m.Serving():
                self._serving.set_result(message)
            case m.Lost(failure=failure) if not self._serving.done():
                self._serving.set_exception(failure.to_error())
            case m.Lost(address) if address.startswith("proposer"):
                self.send(message)
            case m.Lost(failure=failure):
                self._failure = failure
                self._router.on_failure(failure)

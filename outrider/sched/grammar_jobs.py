"""Waits, off the step loop, for requests' grammars to compile and for their finished replies to be checked."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from outrider.errors import Failure
from outrider.grammar.compiler import GrammarCompiler
from outrider.sched.request import Request
from outrider.text.vocabulary import Vocabulary


class GrammarJobs:
    def __init__(self, vocabulary: Vocabulary, eos_ids: tuple[int, ...], wake: Callable[[], None]) -> None:
        self._compiler = GrammarCompiler(vocabulary, eos_ids)
        self._wake = wake
        self._futures: dict[Request, Future[Any]] = {}
        self._done: deque[Request] = deque()

    def __len__(self) -> int:
        return len(self._futures)

    def compile(self, request: Request) -> None:
        assert request.spec.grammar
        self._await(request, self._compiler.compile(request.spec.grammar))

    def check(self, request: Request) -> None:
        assert request.spec.grammar
        self._await(request, self._compiler.check(request.spec.grammar, request.text.whole()))

    def abandon(self, request: Request) -> None:
        if future := self._futures.pop(request, None):
            self._compiler.abandon(future)

    def take_done(self) -> Iterator[Request]:
        """Requests whose wait is over: constrained, found valid, or failed."""
        while self._done:
            request = self._done.popleft()
            if future := self._futures.pop(request, None):
                if error := future.exception():
                    request.fail(Failure.of(error))
                elif not request.finish_reason:
                    request.constrain(future.result())
                yield request

    def close(self) -> None:
        self._compiler.close()

    def _await(self, request: Request, future: Future[Any]) -> None:
        def on_done(_: Future[Any]) -> None:
            self._done.append(request)
            self._wake()

        self._futures[request] = future
        future.add_done_callback(on_done)

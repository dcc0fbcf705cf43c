"""Compiles grammars and checks replies in the background, so the caller never waits."""

import threading
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from outrider.errors import InvalidReplyError, InvalidRequestError
from outrider.grammar.loader import Grammar, GrammarLoader, grammar_cache
from outrider.grammar.pool import Job, JobLostError, Setup, WorkerPool, low_niceness, lower_priority
from outrider.protocol.grammar_spec import GrammarSpec
from outrider.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Limits:
    compile_seconds: float = 30  # both are the worker's CPU time, so no wait or pause counts
    check_seconds: float = 10
    memory_bytes: int = 2 << 30  # for each worker, beyond what it starts with
    grammar_bytes: int = 128 << 20
    cache_bytes: int = 256 << 20
    num_workers: int = 4  # at most this many compiles at once, and as many checks besides


class GrammarCompiler:
    """Thread-safe. Futures finish on its own threads."""

    def __init__(self, vocabulary: Vocabulary, eos_token_ids: tuple[int, ...], limits: Limits = Limits()) -> None:
        self._limits = limits
        self._has_eos = bool(eos_token_ids)
        self._loader = GrammarLoader(vocabulary, eos_token_ids, cache_bytes=0, is_lazy=False)
        setup = Setup(vocabulary, eos_token_ids, limits.memory_bytes, limits.grammar_bytes, low_niceness())
        self._pool = WorkerPool(setup)
        self._compiles = ThreadPoolExecutor(limits.num_workers, "grammar-compile", lower_priority, (setup.niceness,))
        self._checks = ThreadPoolExecutor(limits.num_workers, "grammar-check")
        self._lock = threading.Lock()
        self._cache = grammar_cache(limits.cache_bytes)
        self._waiters: dict[GrammarSpec, set[Future[Grammar]]] = {}
        self._specs: WeakKeyDictionary[Future[Grammar], GrammarSpec] = WeakKeyDictionary()

    def compile(self, spec: GrammarSpec) -> Future[Grammar]:
        """Each call gets a future of its own, which fails with `InvalidRequestError` if the spec is at fault."""
        future: Future[Grammar] = Future()
        with self._lock:
            self._specs[future] = spec
            if not self._has_eos:
                future.set_exception(InvalidRequestError("structured output needs a model with an EOS token"))
            elif spec in self._cache:
                future.set_result(self._cache[spec])
            elif spec in self._waiters:
                self._waiters[spec].add(future)
            else:
                waiters = {future}
                self._compiles.submit(self._compile_for, spec, waiters)
                self._waiters[spec] = waiters
        return future

    def abandon(self, future: Future[Grammar]) -> None:
        """Cancels `future`, and stops the work if no other future waits for it."""
        future.cancel()
        with self._lock:
            if (spec := self._specs.get(future)) and (waiters := self._waiters.get(spec)):
                waiters.discard(future)
                if not waiters:
                    del self._waiters[spec]

    def check(self, spec: GrammarSpec, text: str) -> Future[None]:
        """Fails with `InvalidReplyError`. `text` includes reasoning and control tokens, but not the final EOS."""
        return self._checks.submit(self._check, spec, text)

    def close(self) -> None:
        self._pool.close()
        self._compiles.shutdown()
        self._checks.shutdown()

    def _compile_for(self, spec: GrammarSpec, waiters: set[Future[Grammar]]) -> None:
        outcome: Grammar | Exception
        try:
            self._pool.start()
            _ = self._loader.compiler  # imports xgrammar here while the pool's process does the same
            if not waiters:
                return
            serialized = self._pool.run(Job(spec, None, self._limits.compile_seconds), lambda: bool(waiters))
            outcome = self._loader.load(serialized)
        except JobLostError as error:
            outcome = InvalidRequestError(f"compiling the {spec.kind} constraint {error}")
        except Exception as error:
            outcome = error
        with self._lock:
            if self._waiters.get(spec) is waiters:
                del self._waiters[spec]
            if isinstance(outcome, Grammar) and outcome.num_bytes <= self._cache.maxsize:
                self._cache[spec] = outcome
        for future in waiters:
            with suppress(InvalidStateError):  # abandoned just now
                if isinstance(outcome, Grammar):
                    future.set_result(outcome)
                else:
                    future.set_exception(outcome)

    def _check(self, spec: GrammarSpec, text: str) -> None:
        try:
            self._pool.run(Job(spec, text, self._limits.check_seconds))
        except JobLostError as error:
            raise InvalidReplyError(f"checking the reply {error}") from None

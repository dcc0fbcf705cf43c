"""The program behind `WorkerPool`: the fork server, and the workers that it forks."""

import gc
import os
import re
import resource
import signal
import socket
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import msgspec
import psutil

from outrider.child_process import connect_to_parent
from outrider.errors import Failure, InvalidReplyError, InvalidRequestError, OutriderError
from outrider.grammar.build import build_for_masks
from outrider.grammar.check import Checker
from outrider.grammar.ebnf import text_of
from outrider.grammar.json_schema import automata
from outrider.grammar.loader import GrammarLoader, serialize
from outrider.grammar.pool import FORK, Job, Setup, lower_priority

_GRACE_SECONDS = 5
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+: (Check failed: .*? is false: )?")


class _Jobs:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._checker = Checker(setup.vocabulary)
        self._loader = GrammarLoader(setup.vocabulary, setup.eos_token_ids, is_lazy=False)
        _ = self._loader.compiler  # once, before any fork

    def serve(self, connection: Connection) -> None:
        lower_priority(self._setup.niceness)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError, OSError):  # a lower limit is in force already, or the system has none
            limit = psutil.Process().memory_info().vms + self._setup.memory_bytes
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        while True:
            job = msgspec.msgpack.decode(connection.recv_bytes(), type=Job)
            # The timer ends the work even in native code, in case no process is left to kill it.
            signal.setitimer(signal.ITIMER_PROF, job.seconds + _GRACE_SECONDS)
            result = self._run(job)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send_bytes(msgspec.msgpack.encode(result))

    def _run(self, job: Job) -> bytes | Failure:
        automata.searching.cache_clear()  # it would be shared between cache salts
        try:
            if job.text is None:
                return self._compile(job)
            self._checker.check(job.spec, job.text)
            return b""
        except OutriderError as error:
            return Failure.of(error)
        except Exception as error:
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                raise  # the heap may be corrupt, so this worker exits
            reason = _LOG_PREFIX.sub("", str(error)).strip()[:500]
            if job.text is None:
                return Failure.of(InvalidRequestError(f"{job.spec.kind} cannot be compiled: {reason}"))
            return Failure.of(InvalidReplyError(f"the reply cannot be checked: {reason}"))

    def _compile(self, job: Job) -> bytes:
        built = build_for_masks(job.spec, self._setup.vocabulary)
        source = text_of(built.grammar)  # given the object, xgrammar would print and misread it itself
        compiled = self._loader.compile(source, job.spec.cache_salt)
        if compiled.memory_size_bytes > self._setup.grammar_bytes:
            limit = self._setup.grammar_bytes >> 20
            raise InvalidRequestError(f"the compiled {job.spec.kind} is larger than the limit of {limit} MiB")
        return serialize(source, built.markers, compiled.memory_size_bytes, job.spec.cache_salt)


def _fork_on_request(control: Connection, workers: set[int]) -> None:
    control.send_bytes(b"")  # the imports are done
    jobs = _Jobs(msgspec.msgpack.decode(control.recv_bytes(), type=Setup))
    gc.freeze()  # or each worker's collector would copy the pages that they share
    while True:
        if (request := control.recv_bytes()) != FORK:
            workers.remove(int(request))
            _kill(int(request))
            control.send_bytes(b"")
            continue
        ours, theirs = Pipe()
        if (pid := os.fork()) == 0:
            try:
                control.close()
                theirs.close()
                jobs.serve(ours)
            finally:
                os._exit(1)
        workers.add(pid)
        control.send_bytes(str(pid).encode())
        with ours, theirs, socket.socket(fileno=os.dup(control.fileno())) as channel:
            socket.send_fds(channel, [b"."], [theirs.fileno()])


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def main() -> None:
    workers: set[int] = set()
    try:
        with suppress(EOFError, ConnectionError):  # the pool has closed, or its process has died
            _fork_on_request(connect_to_parent(), workers)
    finally:
        for pid in workers:
            _kill(pid)
    os._exit(0)  # tearing torch down would take a second


if __name__ == "__main__":
    main()

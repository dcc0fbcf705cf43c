"""Disposable worker processes, forked from a fork server that has already imported xgrammar."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import msgspec
import psutil

from outrider.child_process import start_child
from outrider.errors import Failure, ServiceError
from outrider.protocol.grammar_spec import GrammarSpec
from outrider.text.vocabulary import Vocabulary

_NICENESS = 5  # about a quarter of a contended core, so decoding slows little and the job still finishes
_POLL_SECONDS = 0.05
# A job's limit is on CPU time. Other timeouts count polls, so that time when this process is paused is left out.
_MAX_POLLS = 6000
_MAX_IDLE_WORKERS = 3
FORK = b"fork"  # asks the fork server for a worker; its only other request is the pid of one to kill


class Setup(msgspec.Struct):
    vocabulary: Vocabulary
    eos_token_ids: tuple[int, ...]
    memory_bytes: int
    grammar_bytes: int
    niceness: int


class Job(msgspec.Struct):
    spec: GrammarSpec
    text: str | None  # the reply to check, or None to compile
    seconds: float


class JobLostError(Exception):
    """The worker crashed, ran out of time or was stopped. The message completes "The work ..."."""


@dataclass
class _Worker:
    pid: int
    connection: Connection
    server: "_ForkServer"


class WorkerPool:
    """Thread-safe. Each call to `run` has a worker to itself."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._server: _ForkServer | None = None
        self._idle: list[_Worker] = []
        self._is_closed = threading.Event()

    def start(self) -> None:
        """Starts the import in the background, if it has not begun."""
        with self._lock:
            self._live_server()

    def run(self, job: Job, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        worker = self._take()
        try:
            process = psutil.Process(worker.pid)
            started = used = _cpu_seconds(process)
            num_idle_polls = 0
            worker.connection.send_bytes(msgspec.msgpack.encode(job))
            while not worker.connection.poll(_POLL_SECONDS):
                if self._is_closed.is_set() or not is_wanted():
                    raise JobLostError("was stopped")
                before, used = used, _cpu_seconds(process)
                num_idle_polls = num_idle_polls + 1 if used == before else 0
                if num_idle_polls > _MAX_POLLS:
                    raise ServiceError("a grammar worker has stopped running")
                if used - started > job.seconds:
                    raise JobLostError(f"took longer than the limit of {job.seconds:g} s of CPU time")
            result = msgspec.msgpack.decode(worker.connection.recv_bytes(), type=bytes | Failure)
        except (EOFError, OSError, psutil.Error):
            self._discard(worker)
            limit = self._setup.memory_bytes >> 20
            raise JobLostError(f"crashed, or needed more memory than the limit of {limit} MiB") from None
        except (JobLostError, ServiceError):
            self._discard(worker)
            raise
        self._give_back(worker)
        if isinstance(result, Failure):
            raise result.to_error()
        return result

    def close(self) -> None:
        self._is_closed.set()
        with self._lock:
            for worker in self._idle:
                worker.connection.close()
            self._idle.clear()
            if self._server:
                self._server.close()

    def _live_server(self) -> "_ForkServer":
        if self._is_closed.is_set():
            raise JobLostError("was stopped")
        if self._server is None or self._server.has_exited():
            if self._server:
                self._server.close()
            self._server = _ForkServer(self._setup, self._is_closed)
        return self._server

    def _take(self) -> _Worker:
        with self._lock:
            server = self._live_server()
            while self._idle:
                worker = self._idle.pop()
                if worker.server is server and not worker.connection.poll():  # readable means that it has died
                    return worker
                worker.server.kill(worker)
            return server.fork()

    def _give_back(self, worker: _Worker) -> None:
        with self._lock:
            if len(self._idle) < _MAX_IDLE_WORKERS and not self._is_closed.is_set():
                self._idle.append(worker)
            else:
                worker.server.kill(worker)

    def _discard(self, worker: _Worker) -> None:
        with self._lock:
            worker.server.kill(worker)


def low_niceness() -> int:
    """Counted from this process's own, since Ray may start its workers at 15."""
    return os.getpriority(os.PRIO_PROCESS, os.getpid()) + _NICENESS


def lower_priority(niceness: int) -> None:
    """Of the calling thread, on Linux."""
    with suppress(OSError):  # it is lower already
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


class _ForkServer:
    """The process that forks workers. Only it kills and reaps them, so a pid is never stale when it is used."""

    def __init__(self, setup: Setup, is_closed: threading.Event) -> None:
        self._unsent_setup: Setup | None = setup
        self._is_closed = is_closed
        # Forking is safe only with a single thread, and BLAS would start more.
        single_threaded = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process, self._control = start_child("outrider.grammar.worker", **single_threaded)

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def fork(self) -> _Worker:
        try:
            if self._unsent_setup:
                self._receive()  # it has finished importing
                self._control.send_bytes(msgspec.msgpack.encode(self._unsent_setup))
                self._unsent_setup = None
            self._control.send_bytes(FORK)
            pid = int(self._receive())
            with socket.socket(fileno=os.dup(self._control.fileno())) as control:
                control.setblocking(True)
                _, (descriptor,), _, _ = socket.recv_fds(control, 1, 1)
        except (EOFError, OSError, ValueError) as error:
            self.close()
            raise ServiceError("the grammar compiler's process failed; see its log") from error
        os.set_inheritable(descriptor, False)
        return _Worker(pid, Connection(descriptor), self)

    def kill(self, worker: _Worker) -> None:
        with suppress(EOFError, OSError):
            self._control.send_bytes(str(worker.pid).encode())
            self._control.recv_bytes()
        worker.connection.close()

    def close(self) -> None:
        self._control.close()  # on this it kills its workers and exits
        if self._unsent_setup:
            self._process.kill()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _receive(self) -> bytes:
        for _ in range(_MAX_POLLS):
            if self._control.poll(_POLL_SECONDS):
                return self._control.recv_bytes()
            if self._is_closed.is_set():
                break
        raise TimeoutError

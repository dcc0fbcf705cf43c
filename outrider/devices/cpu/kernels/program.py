"""Runs a list of kernel calls on a thread pool."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from outrider.devices.cpu.kernels.compiling import Kernel, cached
from outrider.devices.cpu.kernels.formats import LINE
from outrider.devices.cpu.kernels.native import atomic_increment, atomic_read, call_kernel, pause, yield_core
from outrider.kernel_cache import cached_jit

_SPINS_BEFORE_YIELDING = 200


class Call:
    """A kernel with its arguments. An array argument is passed as its address, and is kept alive."""

    def __init__(self, kernel: Kernel, num_tasks: int, scratch_bytes: int, **arguments: Any) -> None:
        self.kernel = kernel
        self.num_tasks = num_tasks
        self.scratch_bytes = scratch_bytes
        self.record = np.zeros(1, kernel.arguments)
        self._arrays: dict[str, np.ndarray] = {}
        self.update(**arguments)

    def update(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                self._arrays[name] = value
                value = value.ctypes.data
            self.record[name] = value or 0


class Program:
    """Calls to make in order. The tasks of one call may run side by side."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.scratch_bytes = max(call.scratch_bytes for call in calls)
        self.tasks = np.array(
            [
                (call.kernel.native.address, call.record.ctypes.data, task, call.num_tasks)
                for call in calls
                for task in range(call.num_tasks)
            ],
            np.int64,
        )


@cached_jit
@cached
def _work(tasks: np.ndarray, counters: np.ndarray, scratch: np.ndarray) -> None:
    """Takes tasks in order until none is left, and returns when all are done.

    A thread waits only for tasks that were taken, so one that starts late, or never, blocks no other.
    """
    taken, done = counters.ctypes.data, counters.ctypes.data + 2 * LINE
    aligned_scratch = (np.int64(scratch.ctypes.data) + LINE - 1) // LINE * LINE
    while True:
        index = atomic_increment(taken)
        needed = index - tasks[index, 2] if index < len(tasks) else len(tasks)
        spins = 0
        while atomic_read(done) < needed:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                yield_core()
            pause()
        if index >= len(tasks):
            return
        call_kernel(tasks[index, 0], tasks[index, 1], tasks[index, 2], tasks[index, 3], aligned_scratch)
        atomic_increment(done)


class ThreadPool:
    """Threads that sleep between programs, so actors that share cores never spin against each other."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._executor = ThreadPoolExecutor(max(1, num_threads - 1), "outrider-kernel")
        self._local = threading.local()

    def run(self, program: Program, serial: bool = False) -> None:
        counters = np.zeros(4 * LINE // 8, np.int64)
        for _ in range(0 if serial else self.num_threads - 1):
            self._executor.submit(self._take_tasks, program, counters)
        self._take_tasks(program, counters)

    def _take_tasks(self, program: Program, counters: np.ndarray) -> None:
        if len(getattr(self._local, "scratch", ())) < program.scratch_bytes + LINE:
            self._local.scratch = np.empty(program.scratch_bytes + LINE, np.uint8)
        _work(program.tasks, counters, self._local.scratch)

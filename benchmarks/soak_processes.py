"""Watches the processes of `soak.py`: their memory, open files and CPU time, and any that are left behind."""

import contextlib
import time
from dataclasses import dataclass, field

import numpy as np
import psutil

from tests.support.cluster import is_alive

_MAX_GROWTH_MIB, _MAX_MORE_FILES = 8, 16
_KEEPS_LOGS_OPEN = "log_monitor.py"  # Ray's, which holds two files for each dead actor, up to a limit of its own


@dataclass
class _History:
    born: float
    name: str = ""
    seconds: float = 0.0  # from its first sample to its last
    cpu_seconds: float = 0.0
    mebibytes: list[float] = field(default_factory=list)
    num_files: list[float] = field(default_factory=list)


class Processes:
    """This process and all that descend from it. One that loses its parent is still watched."""

    def __init__(self) -> None:
        self._histories: dict[psutil.Process, _History] = {}
        self.roles: dict[int, str] = {}  # by pid

    @property
    def cpu_seconds(self) -> float:
        return sum(history.cpu_seconds for history in self._histories.values())

    def alive(self) -> set[psutil.Process]:
        """But for the idle workers that Ray keeps."""
        self.sample()
        return {each for each, history in self._histories.items() if history.name != "ray::IDLE" and is_alive(each)}

    def name(self, process: psutil.Process) -> str:
        return f"{self.roles.get(process.pid, self._histories[process].name)} ({process.pid})"

    def sample(self) -> None:
        now = time.monotonic()
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied), process.oneshot():
                history = self._histories.setdefault(process, _History(now))
                memory, times = process.memory_info(), process.cpu_times()
                if command := process.cmdline():  # a process that is ending has none
                    history.name, history.seconds = _short_name(command), now - history.born
                    history.cpu_seconds = times.user + times.system
                    history.mebibytes.append((memory.rss - memory.shared) / 2**20)
                    history.num_files.append(process.num_fds())

    def report(self, min_seconds: float, cache_mebibytes: dict[str, float]) -> list[str]:
        """Prints a row for each process that lived that long, and returns the leaks.

        Growth counts from the second quarter of a life, since in the first, modules load and most caches fill.
        `cache_mebibytes` has the size of those that take longer, by role.
        """
        leaks = []
        print(f"{'process':<40}{'minutes':>8}{'MiB, by quarter of its life':>32}{'open files':>20}")
        for process, history in self._histories.items():
            if history.seconds >= min_seconds and len(history.mebibytes) >= 4:
                memory, files = _by_quarter(history.mebibytes), _by_quarter(history.num_files)
                cells = [f"{each:8.1f}" for each in memory] + [f"{each:5.0f}" for each in files]
                print(f"{self.name(process):<40}{history.seconds / 60:8.1f}", *cells, sep="")
                growth, more_files = memory[3] - memory[1], files[3] - files[1]
                room = _MAX_GROWTH_MIB + cache_mebibytes.get(self.roles.get(process.pid, ""), 0)
                if growth > room or (more_files > _MAX_MORE_FILES and history.name != _KEEPS_LOGS_OPEN):
                    leaks.append(f"{self.name(process)} grew by {growth:.1f} MiB and {more_files:.0f} open files")
        return leaks


def _by_quarter(samples: list[float]) -> list[float]:
    return [float(np.median(quarter)) for quarter in np.array_split(samples, 4)]


def _short_name(command: list[str]) -> str:
    if command[0].startswith("ray::"):
        return command[0].strip().partition(".")[0]
    if "-c" in command:
        return "ray start"
    program = next(word for word in command if not word.startswith("-") and "python" not in word.rpartition("/")[2])
    return program.rpartition("/")[2]

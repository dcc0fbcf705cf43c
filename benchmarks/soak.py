"""Soaks a split service on tiny models in mixed requests, cancels, bad input and faults, and looks for leaks.

From the repository's root:
    python -m benchmarks.soak --minutes 30
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx2
import psutil

from benchmarks.soak_clients import MAX_MODEL_LEN, Clients
from benchmarks.soak_processes import Processes
from outrider import LLM
from outrider.client.handle import Handle
from outrider.cluster import remote
from outrider.conformance.tiny import save_model
from tests.server.support import running_server
from tests.support.cluster import Cluster, wait_until
from tests.support.engine import is_idle, local
from tests.support.faults import actors, await_replacement, strike, whole

NAME = "soak"
SERVICE = {
    "placement": "split",
    "scorer": {"replicas": 2},
    "max_model_len": MAX_MODEL_LEN,
    "prefix_cache_memory_bytes": 4 << 20,
    "max_num_batched_tokens": 96,
    "freeze_timeout": 9,
    "num_threads": 1,
}
HANG_SECONDS = 180
SUFFIX_ARCHIVE_MIB = 40  # the suffix drafter keeps that much of earlier replies, and fills it slowly
# Faults come in two spells, given as shares of the run. The later one spares the scheduler and the proposer, and
# both spare scorer/0, the front and the server, so that a leak in any of them has most of the run to show.
SPELLS = {
    (0.03, 0.25): [
        ("kill", "scheduler"),
        ("freeze", "proposer/0"),
        ("freeze", "scheduler"),
        ("kill", "scorer/1"),
        ("kill", "proposer/0"),
        ("kill_with_scheduler", "sampler"),
    ],
    (0.7, 0.9): [("kill", "scorer/1"), ("freeze", "sampler"), ("freeze", "scorer/1"), ("kill", "sampler")],
}
MAX_FAULTS_IN_A_SPELL = 12


class Soak:
    def __init__(self, llm: Handle, cluster: Cluster, processes: Processes, options: argparse.Namespace) -> None:
        self.errands: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.problems: list[str] = []
        self._llm, self._cluster, self._processes, self._options = llm, cluster, processes, options
        self._seconds = 60 * options.minutes
        self._started = time.monotonic()

    async def run(self, url: str, plain: Handle) -> None:
        async with httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
            clients = Clients(self._llm, NAME, http, plain, self._options.seed)
            await asyncio.gather(self._send_waves(clients), asyncio.to_thread(self._inflict_faults))

    @property
    def _progress(self) -> float:
        return (time.monotonic() - self._started) / self._seconds

    async def _send_waves(self, clients: Clients) -> None:
        """Errands come together, so that they crowd the cache, and the pauses between waves keep the CPU's share."""
        sizes = random.Random(self._options.seed)
        self._processes.sample()
        while self._progress < 1:
            started, cpu_seconds = time.monotonic(), self._processes.cpu_seconds
            await asyncio.gather(*map(self._run_errand, clients.errands(sizes.choice([1, 6, 12, 24]))))
            self._processes.sample()
            due = started + (self._processes.cpu_seconds - cpu_seconds) / self._options.cores
            await asyncio.sleep(min(due - time.monotonic(), 5))  # the load goes on while a replacement loads

    async def _run_errand(self, errand: Callable[[], Awaitable[None]]) -> None:
        self.errands[errand.__name__] += 1
        try:
            await asyncio.wait_for(errand(), HANG_SECONDS)
        except TimeoutError:
            self._note(f"{errand.__name__} hung")
        except Exception as error:
            self._note(f"{errand.__name__}: {error!r}")

    def _inflict_faults(self) -> None:
        for (start, end), faults in SPELLS.items():
            for index, (fault, address) in zip(range(MAX_FAULTS_IN_A_SPELL), itertools.cycle(faults)):
                due = start + (end - start) * index / MAX_FAULTS_IN_A_SPELL
                time.sleep(max(0, due - self._progress) * self._seconds)
                self._name_actors()
                wait_until(lambda: self._llm.status()["requests"]["running"] or self._progress > 1, HANG_SECONDS)
                if self._progress > end:
                    break
                self._log(f"{fault} {address}")
                before = whole(self._llm)
                strike(self._cluster, fault, address, before)
                await_replacement(self._llm, address, before)
                self.faults[fault] += 1
        self._name_actors()

    def _name_actors(self) -> None:
        self._processes.roles |= {actor["pid"]: address for address, actor in whole(self._llm).items()}

    def _note(self, problem: str) -> None:
        self.problems.append(problem)
        self._log(problem)

    def _log(self, text: str) -> None:
        print(f"{self._progress:4.0%}, {self.errands.total()} errands: {text}", flush=True)


def check_scheduler(llm: Handle) -> list[str]:
    """No request or block is left, and the load did what it is there for."""
    problems = [] if holds_soon(lambda: is_idle(llm)) else ["requests or cache blocks are left"]
    status = llm.status()
    counts = status["totals"] | status["speculation"]
    required = {name: counts[name] for name in ("preemptions", "prefix_cache_hits", "draft_tokens", "accepted_tokens")}
    print(f"The last scheduler made {counts['generation_tokens']} tokens: {required}")
    print(f"It has left: {status['requests']}, {status['cache']}")
    return problems + [f"the run had no {name}" for name, count in required.items() if not count]


def check_processes(processes: Processes, allowed: Callable[[], set[psutil.Process]], when: str) -> list[str]:
    holds_soon(lambda: processes.alive() <= allowed())
    return [f"{processes.name(process)} is left {when}" for process in processes.alive() - allowed()]


def processes_of(llm: Handle) -> set[psutil.Process]:
    """The present actors, and the scheduler's grammar workers."""
    present = {address: psutil.Process(actor["pid"]) for address, actor in actors(llm).items()}
    return {*present.values(), *present["scheduler"].children(recursive=True)}


def holds_soon(condition: Callable[[], object]) -> bool:
    with contextlib.suppress(AssertionError):
        return bool(wait_until(condition, seconds=30))
    return False


def soak(options: argparse.Namespace, folder: Path, cluster: Cluster) -> list[str]:
    model = options.model or save_model(folder / "target")
    speculation = options.speculative_config or {
        "model": save_model(folder / "drafter", noise=0.05),
        "num_speculative_tokens": 4,
        "adaptive": False,  # on tiny models the budget would rightly stop drafting
    }
    sizes = {"kv_cache_memory_bytes": options.kv_cache_memory_bytes}
    processes = Processes()
    rays_own = processes.alive()
    with (
        LLM(model, name=NAME, address=cluster.address, speculative_config=speculation, **SERVICE, **sizes) as llm,
        running_server(folder / "server.log", f"--name={NAME}", f"--address={cluster.address}") as (server, url),
    ):
        processes.roles |= {psutil.Process().pid: "clients and plain engine", server.pid: "server"}
        lasting = processes.alive() - processes_of(llm)
        with local(model, max_model_len=MAX_MODEL_LEN, enable_prefix_caching=False) as plain:
            run, cpu_seconds = Soak(llm, cluster, processes, options), processes.cpu_seconds
            asyncio.run(run.run(url, plain))
        print(f"\n{run.errands.total()} errands: {dict(run.errands)}\n{run.faults.total()} faults: {dict(run.faults)}")
        print(f"{(processes.cpu_seconds - cpu_seconds) / 60 / options.minutes:.2f} cores on average")
        caches = {"proposer/0": SUFFIX_ARCHIVE_MIB} if speculation.get("method") in (None, "suffix") else {}
        problems = run.problems + processes.report(60 * options.minutes / 2, caches) + check_scheduler(llm)
        problems += check_processes(processes, lambda: lasting | processes_of(llm), "beside the service")
        if "Traceback" in (log := (folder / "server.log").read_text()):
            problems.append(f"the server logged an error:\n{log}")
        remote.stop(NAME, cluster.address)
    return problems + check_processes(processes, lambda: rays_own, "after the service has stopped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--cores", type=float, default=0.5, help="the CPU that all processes together should use")
    parser.add_argument("--model", help="the folder of a tiny target; by default that of save_model(folder)")
    parser.add_argument("--speculative-config", type=json.loads, help="JSON; by default a blurred copy of the target")
    parser.add_argument("--kv-cache-memory-bytes", type=int, default=288 << 10, help="little more than one context")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster, cluster.joinable():
        problems = soak(options, Path(folder), cluster)
    print(*problems or ["Every reply was the plain one, nothing leaked and no client hung."], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()

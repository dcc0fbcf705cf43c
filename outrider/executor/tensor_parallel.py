"""Rank 0, the driver. It starts the other ranks, broadcasts its commands, and stops them all if one fails."""

import contextlib
import copy
import dataclasses
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from outrider.child_process import start_child
from outrider.errors import Failure, RankLostError
from outrider.executor import commands
from outrider.models.base import Runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.collectives import TPGroup
from outrider.models.sharding import read_plan
from outrider.sampling.sample import Logits

_EXIT_WAIT_SECONDS = 0.2  # for a failed rank to exit, so that the error can give its cause


class TensorParallelRunner(Runner):
    """Wraps the driver's own runner, of any device family."""

    def __init__(self, spec: ModelSpec, config: Any, library: str, load_rank: Callable[[TPGroup], Runner]) -> None:
        read_plan(config, spec.tp_size)  # refuses a model before any process starts
        self._workers: list[_RankProcess] = []
        self._is_loaded = False  # while loading, every rank runs the same trial passes without a command
        with self._failing_together(), tempfile.TemporaryDirectory(prefix="outrider-ranks") as folder:
            store_path = str(Path(folder) / "store")
            for rank in range(1, spec.tp_size):
                self._workers.append(_RankProcess(rank))
                self._workers[-1].send(commands.encode(commands.Load(spec, rank, store_path)))
            for worker in self._workers:  # the rendezvous would not notice one that has died
                worker.wait_until_ready()
            self._own = own = load_rank(TPGroup(library, store_path, 0, spec.tp_size))
        self.model_info, self.capabilities, self.max_num_tokens = own.model_info, own.capabilities, own.max_num_tokens
        self.num_blocks, self.max_idle_blocks = own.num_blocks, own.max_idle_blocks
        self._is_loaded = True

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            with self._failing_together():
                self._broadcast(commands.Move(list(moves)))
                self._own.move(moves)

    def forward(self, seqs: list[SequenceInput]) -> Logits:
        with self._failing_together():
            self._broadcast(commands.Forward([dataclasses.replace(seq, logits_indices=()) for seq in seqs]))
            return self._own.forward(seqs)

    def read_hidden_states(self, addresses: Sequence[int]) -> Tensor:
        """Every rank has the whole residual stream."""
        return self._own.read_hidden_states(addresses)

    def measure_passes(self) -> dict[int, float]:
        """The runner chooses its passes by this rank's clock, so each must be broadcast."""
        runner: Any = copy.copy(self._own)
        runner.forward = self.forward
        return runner.measure_passes()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        if self._is_loaded:
            self._own.close()

    def _broadcast(self, command: commands.Command) -> None:
        data = commands.encode(command)
        for worker in self._workers:
            worker.send(data)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """After any error the ranks are out of sync, so none may go on."""
        try:
            yield
        except Exception as error:
            if not (self._is_loaded or isinstance(error, RankLostError)):
                self.close()
                raise
            # Whatever the error, since a graph replay reports a lost rank with the vendor's own exception.
            causes = [cause for each in self._workers if (cause := each.exit_reason())]
            self.close()
            raise RankLostError(f"the scorer's ranks have stopped: {'; '.join(causes) or error}") from error


class _RankProcess:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._failure: Failure | None = None
        self._process, self._connection = start_child("outrider.executor.rank_worker")

    def send(self, data: bytes) -> None:
        try:
            self._connection.send_bytes(data)
        except OSError as error:
            raise RankLostError(f"rank {self._rank} is gone") from error

    def wait_until_ready(self) -> None:
        if not self._receive() or self._failure:
            raise RankLostError(f"rank {self._rank} did not start")

    def exit_reason(self) -> str | None:
        """None if it still runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_SECONDS)
        if (code := self._process.returncode) is None:
            return None
        while self._receive():
            pass
        if self._failure:
            return f"rank {self._rank} failed: {self._failure.message}"
        return f"rank {self._rank} " + (f"was killed by signal {-code}" if code < 0 else f"exited with {code}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _receive(self) -> bool:
        try:
            self._failure = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Failure | None)
        except (EOFError, OSError):
            return False
        return True

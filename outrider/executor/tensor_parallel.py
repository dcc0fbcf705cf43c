"""The first shard. It starts the others, has them repeat what it does, and ends them all if one fails."""

import contextlib
import copy
import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from outrider.errors import Failure, RankLostError
from outrider.executor import commands
from outrider.models.base import Runner
from outrider.models.batch import SequenceInput
from outrider.models.checkpoint import ModelSpec
from outrider.models.collectives import TPGroup
from outrider.models.sharding import read_plan
from outrider.sampling.sample import Logits

_LAST_WORDS_SECONDS = 0.2


class TensorParallelRunner(Runner):
    """Stands before the first shard's own runner, of any family."""

    def __init__(self, spec: ModelSpec, config: Any, library: str, load_rank: Callable[[TPGroup], Runner]) -> None:
        read_plan(config, spec.tp_size)  # refuses a model before any process starts
        self._followers: list[_Follower] = []
        self._is_leading = False  # while loading, each shard makes the same trial passes unasked
        with self._as_one(), tempfile.TemporaryDirectory(prefix="outrider-shards") as folder:
            store_path = str(Path(folder) / "store")
            for rank in range(1, spec.tp_size):
                self._followers.append(_Follower(rank))
                self._followers[-1].send(commands.encode(commands.Load(spec, rank, store_path)))
            for follower in self._followers:  # the rendezvous would not notice one that has died
                follower.wait_until_ready()
            self._own = own = load_rank(TPGroup(library, store_path, 0, spec.tp_size))
        self.model_info, self.capabilities, self.max_num_tokens = own.model_info, own.capabilities, own.max_num_tokens
        self.num_blocks, self.max_idle_blocks = own.num_blocks, own.max_idle_blocks
        self._is_leading = True

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        if moves:
            with self._as_one():
                self._tell(commands.Move(list(moves)))
                self._own.move(moves)

    def forward(self, seqs: list[SequenceInput]) -> Logits:
        with self._as_one():
            self._tell(commands.Pass([dataclasses.replace(seq, logits_indices=()) for seq in seqs]))
            return self._own.forward(seqs)

    def read_hidden_states(self, addresses: Sequence[int]) -> Tensor:
        """Every shard has the whole residual stream."""
        return self._own.read_hidden_states(addresses)

    def measure_passes(self) -> dict[int, float]:
        """The family chooses the passes, by this shard's clock, so the followers must be told of each."""
        led: Any = copy.copy(self._own)
        led.forward = self.forward
        return led.measure_passes()

    def close(self) -> None:
        for follower in self._followers:
            follower.end()
        if self._is_leading:
            self._own.close()

    def _tell(self, order: commands.Order) -> None:
        data = commands.encode(order)
        for follower in self._followers:
            follower.send(data)

    @contextlib.contextmanager
    def _as_one(self) -> Iterator[None]:
        """After any error the shards are out of step, so none may go on."""
        try:
            yield
        except Exception as error:
            if not (self._is_leading or isinstance(error, RankLostError)):
                self.close()
                raise
            # Whatever the error, since a replayed graph reports a lost shard in its vendor's way.
            causes = [cause for each in self._followers if (cause := each.cause_of_end())]
            self.close()
            raise RankLostError(f"the scorer's shards have stopped: {'; '.join(causes) or error}") from error


class _Follower:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._failure: Failure | None = None
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "outrider.executor.rank_worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # Ray adds a job's folders to the path
            )

    def send(self, data: bytes) -> None:
        try:
            self._connection.send_bytes(data)
        except OSError as error:
            raise RankLostError(f"shard {self._rank} is gone") from error

    def wait_until_ready(self) -> None:
        if not self._receive() or self._failure:
            raise RankLostError(f"shard {self._rank} did not start")

    def cause_of_end(self) -> str | None:
        """None if it still runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LAST_WORDS_SECONDS)
        if (code := self._process.returncode) is None:
            return None
        while self._receive():
            pass
        if self._failure:
            return f"shard {self._rank} failed: {self._failure.message}"
        return f"shard {self._rank} " + (f"was killed by signal {-code}" if code < 0 else f"exited with {code}")

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _receive(self) -> bool:
        try:
            self._failure = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Failure | None)
        except (EOFError, OSError):
            return False
        return True

"""How the tensor-parallel ranks of one model exchange partial results."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from outrider.errors import RankLostError

TIMEOUT = timedelta(minutes=5)  # for a rank that is slow to load, or frozen; a dead one is noticed at once
_INT32_LIMIT = 1 << 31


def _gloo(store: Any, rank: int, size: int) -> tuple[Any, torch.device]:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]  # Gloo has no authentication
    options._timeout = TIMEOUT
    return gloo(store, rank, size, options), torch.device("cpu")


# Each joins a rank to the others, and gives torch's group and the rank's device. A backend adds its own.
LIBRARIES: dict[str, Callable[[Any, int, int], tuple[Any, torch.device]]] = {"gloo": _gloo}


class TPGroup:
    """One rank's end. It is never torch's default group, so a process may be in several."""

    def __init__(self, library: str, store_path: str, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._group, self._device = LIBRARIES[library](distributed.FileStore(store_path, size), rank, size)

    @torch.compiler.disable  # a compiled layer stops here, and goes on with the parts
    def gather(self, part: Tensor) -> list[Tensor]:
        """Every rank's tensor, in rank order. All have one shape."""
        parts = [part.new_empty(part.shape) for _ in range(self.size)]
        try:
            self._group.allgather([parts], [part.contiguous()]).wait()
        except RuntimeError as error:
            raise RankLostError(f"a rank does not answer: {error}") from error
        return parts

    def sum(self, part: Tensor) -> Tensor:
        """Not all-reduce, whose order of summation depends on where in the batch a token lies."""
        total, *others = self.gather(part)
        for other in others:
            total += other
        return total

    def least(self, value: int) -> int:
        """It travels in two halves, since some cards have no 64-bit integers."""
        halves = torch.tensor(divmod(value, _INT32_LIMIT), dtype=torch.int32).to(self._device)
        high, low = min(part.cpu().tolist() for part in self.gather(halves))
        return high * _INT32_LIMIT + low

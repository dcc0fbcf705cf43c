"""Hands out a node's devices and their cores. Ray only counts them, and gives an actor no ids.

A core is a locked file. The kernel frees a lock however its holder ends, so a killed actor leaves nothing to clean up.
"""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from outrider.devices.qaic import CORES_PER_DEVICE
from outrider.devices.qaic.options import QaicOptions
from outrider.errors import ConfigError

_RETRY_SECONDS = 0.2


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises `BlockingIOError` if it is taken, even by this process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextlib.contextmanager
def claimed(device_ids: Sequence[int], options: QaicOptions) -> Iterator[list[int]]:
    """Holds `num_cores` on each of the first `num_devices` that have as many free, and gives those devices' ids."""
    folder = Path(os.environ.get("OUTRIDER_QAIC_LOCKS") or f"{tempfile.gettempdir()}/outrider-qaic-{os.getuid()}")
    if len(device_ids) < options.num_devices:
        raise ConfigError(f"num_devices is {options.num_devices}, and this process sees the AI100 devices {device_ids}")
    deadline = time.monotonic() + options.claim_timeout
    while True:
        with contextlib.ExitStack() as held:
            # One claim at a time, or else two could each take half of what either needs.
            with locked(folder / "claiming"):
                chosen = _take(folder, device_ids, options, held)
            if chosen:
                yield chosen
                return
        if time.monotonic() >= deadline:
            raise ConfigError(
                f"{options.num_devices} of the AI100 devices {device_ids} must have {options.num_cores} cores free, "
                "and other models hold them. To share a device, lower num_cores in the device_options of both"
            )
        time.sleep(_RETRY_SECONDS)


def _take(folder: Path, device_ids: Sequence[int], options: QaicOptions, held: contextlib.ExitStack) -> list[int]:
    chosen: list[int] = []
    for device in device_ids:
        with contextlib.ExitStack() as cores:
            num_taken = 0
            for core in range(CORES_PER_DEVICE):
                with contextlib.suppress(BlockingIOError):
                    cores.enter_context(locked(folder / f"device-{device}-core-{core}", wait=False))
                    num_taken += 1
                if num_taken == options.num_cores:
                    chosen.append(device)
                    held.push(cores.pop_all())
                    break
        if len(chosen) == options.num_devices:
            return chosen
    held.close()
    return []

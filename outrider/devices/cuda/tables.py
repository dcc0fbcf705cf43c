"""How a pass's small inputs reach the card, without the host waiting for it."""

import numpy as np
import torch
from torch import Tensor

_FIRST_LENGTH = 1 << 18


def _staged(values: np.ndarray, device: torch.device) -> Tensor:
    """Torch does not reuse pinned memory until the copies from it are done."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True)


class Table:
    """Words at an address that a CUDA graph can capture. The address changes only when they outgrow their room."""

    def __init__(self, device: torch.device) -> None:
        self.words = torch.zeros(_FIRST_LENGTH, dtype=torch.int32, device=device)

    def write(self, values: list[int] | np.ndarray) -> None:
        if len(values) > len(self.words):
            self.words = self.words.new_zeros(2 * len(values))
        self.words[: len(values)].copy_(_staged(np.asarray(values, np.int32), self.words.device), non_blocking=True)

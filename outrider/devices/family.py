"""What placement and the conformance suite know of a device family, without importing torch or its vendor's code."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

# An error that refuses one of these has its word in it.
Feature = Literal["int8", "recurrent", "sliding", "hidden states", "tensor_parallel_size"]

_ACCEL_NODES, _PCI_DRIVERS = Path("/dev/accel"), Path("/sys/bus/pci/drivers")


@dataclass(frozen=True)
class Family:
    resource: str | None = None  # Ray's name for one card; None for a device that is never reserved
    count_cards: Callable[[], int] = lambda: 0  # those that a process on this machine could use
    find_obstacle: Callable[[], str | None] = lambda: None  # why it cannot run on this machine, if it cannot
    is_known_to_ray: bool = True  # otherwise each node has to declare the resource
    has_divisible_cards: bool = False
    cards_for: Callable[[list[dict[str, Any]]], int] = lambda _: 1  # models in one process, by their device_options
    shared_options: tuple[dict[str, Any], dict[str, Any]] = ({}, {})  # defaults of a target and drafter on one card
    ray_environment: Callable[[], dict[str, str]] = dict  # for a Ray that we start
    memory_share: float | None = None  # the default of the device option gpu_memory_utilization, if it takes that
    torch_device: str | None = None  # None if a vendor's runtime owns the card
    training_device: str = "cpu"  # training has shapes that change with every batch
    max_num_batched_tokens: int = 256  # the default
    lacks: tuple[Feature, ...] = ()

    @property
    def is_emulated(self) -> bool:
        """If it runs on this machine at all, since it has no card here."""
        return bool(self.resource) and not self.count_cards()


def is_importable(package: str) -> bool:
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))


def count_accel_nodes(driver: str) -> int:
    """The cards of one Linux accelerator driver. A container sees all on the bus, but has nodes only for its own."""
    on_bus, nodes = (_PCI_DRIVERS / driver).glob("*:*:*"), _ACCEL_NODES.glob("accel[0-9]*")
    return min(len(list(on_bus)), len(list(nodes)))

"""A device family: what it needs, what it lacks, and its runners. Importing this does not import torch."""

import enum
import functools
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.backend import Backend
    from outrider.models.base import Runner
    from outrider.models.collectives import TPGroup
    from outrider.models.draft_head import DraftHead, HeadRunner

type RankSetup = tuple[str, Callable[[TPGroup], Runner]]  # the collectives library, and what loads a rank in its group

_ACCEL_NODES, _PCI_DRIVERS = Path("/dev/accel"), Path("/sys/bus/pci/drivers")


class Feature(enum.StrEnum):
    """What a family may lack. The loader refuses a model that needs one, with these words."""

    TENSOR_PARALLEL = "tensor_parallel_size above 1"
    HIDDEN_STATES = "hidden states, which a draft head needs"
    INT8 = "int8 quantization"
    RECURRENT = "recurrent layers"
    EXPERTS = "a mixture of experts"
    SLIDING_WINDOW = "a sliding window shorter than the context"


@dataclass(frozen=True)
class Family:
    """A subclass overrides `create_backend`, or else the three methods after it. They import what they need."""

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
    max_default_context: int | None = None  # bounds the default of max_model_len
    lacks: tuple[Feature, ...] = ()

    @property
    def is_emulated(self) -> bool:
        """If it runs on this machine at all, since it has no card here."""
        return bool(self.resource) and not self.count_cards()

    def create_backend(self, spec: ModelSpec, config: Any) -> "Backend":
        raise NotImplementedError

    def create_runner(self, spec: ModelSpec, config: Any) -> "Runner":
        from outrider.models.runner import ModelRunner

        return ModelRunner(spec, config, self.create_backend(spec, config))

    def create_head_runner(self, spec: ModelSpec, head: "DraftHead", target_config: Any) -> "HeadRunner":
        from outrider.models.draft_head import BackendHeadRunner

        return BackendHeadRunner(spec, head, self.create_backend(spec, target_config))

    def prepare_rank(self, spec: ModelSpec, config: Any) -> RankSetup:
        """Checks the device of a tensor-parallel rank before it waits for the others."""
        from outrider.models.runner import ModelRunner

        backend = self.create_backend(spec, config)
        return backend.collectives, functools.partial(ModelRunner, spec, config, backend)


def is_importable(package: str) -> bool:
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))


def count_accel_nodes(driver: str) -> int:
    """The cards of one Linux accelerator driver. A container sees all on the bus, but has nodes only for its own."""
    on_bus, nodes = (_PCI_DRIVERS / driver).glob("*:*:*"), _ACCEL_NODES.glob("accel[0-9]*")
    return min(len(list(on_bus)), len(list(nodes)))

"""Reserves one replica's resources in a placement group, and says what is missing if that fails."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.cluster.hardware import Node
from outrider.config import RoleConfig
from outrider.errors import ConfigError

logger = logging.getLogger(__name__)

_WARN_AFTER_SECONDS = 5.0
_MINIMAL_BUNDLE = {"memory": 1.0}  # a bundle must hold something, and every node has memory


@contextlib.asynccontextmanager
async def reserved(address: str, role: RoleConfig, timeout: float) -> AsyncIterator[dict[str, Any]]:
    """Gives the options of an actor that uses the reservation. While it waits, Ray's autoscaler sees the demand."""
    if not role.bundle and not role.labels:
        yield {}
        return
    group = ray.util.placement_group([role.bundle or _MINIMAL_BUNDLE], bundle_label_selector=[role.labels])
    try:
        ready = asyncio.ensure_future(group.ready())
        await asyncio.wait([ready], timeout=min(timeout, _WARN_AFTER_SECONDS))
        if not ready.done() and timeout > _WARN_AFTER_SECONDS:
            logger.warning("the %s is waiting: %s", address, _shortage(role))
            await asyncio.wait([ready], timeout=timeout - _WARN_AFTER_SECONDS)
        if not ready.done():
            ready.cancel()
            raise ConfigError(f"the {address} was not placed within {timeout:g} s: {_shortage(role)}")
        resources = dict(role.resources)
        yield {
            "num_cpus": role.num_cpus,
            "num_gpus": resources.pop("GPU", 0),
            "memory": resources.pop("memory", None),
            "resources": resources,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
        }
    finally:
        ray.util.remove_placement_group(group)


def live_nodes() -> list[Node]:
    return [Node(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]]


def _shortage(role: RoleConfig) -> str:
    nodes = [node for node in live_nodes() if role.labels.items() <= node.labels.items()]
    if not nodes:
        return f"no node has the labels {role.labels}"
    node = f"node with the labels {role.labels}" if role.labels else "node"
    for name, amount in role.bundle.items():
        if (most := max(each.resources.get(name, 0) for each in nodes)) < amount:
            return f"it needs {amount:g} {name}, and no {node} has more than {most:g}"
    return f"no {node} has {' and '.join(f'{amount:g} {name}' for name, amount in role.bundle.items())} free"

"""Qualcomm Cloud AI100. What Ray reserves is a QID, of which a card has one or four."""

from typing import Any

from outrider.devices.family import Family, Feature, count_accel_nodes, is_importable
from outrider.errors import ConfigError
from outrider.models.checkpoint import ModelSpec

CORES_PER_DEVICE = 16
_DRIVER, _PACKAGE = "qaic", "QEfficient"


def _cards_for(models: list[dict[str, Any]]) -> int:
    """Models share devices only if they split the cores."""
    devices = [options.get("num_devices", 1) for options in models]
    cores = [options.get("num_cores", CORES_PER_DEVICE) for options in models]
    if not all(type(count) is int and count > 0 for count in devices + cores):
        raise ConfigError("num_devices and num_cores must be positive integers")
    return max(devices) if sum(cores) <= CORES_PER_DEVICE else sum(devices)


class QaicFamily(Family):
    def create_runner(self, spec: ModelSpec, config: Any) -> Any:
        from outrider.devices.qaic.runner import QaicRunner

        return QaicRunner(spec, config)


FAMILY = QaicFamily(
    resource="QAIC",
    count_cards=lambda: count_accel_nodes(_DRIVER) if is_importable(_PACKAGE) else 0,
    find_obstacle=lambda: None if is_importable(_PACKAGE) else f"Qualcomm's {_PACKAGE} is not installed",
    is_known_to_ray=False,
    has_divisible_cards=True,
    cards_for=_cards_for,
    shared_options=({"num_cores": 11}, {"num_cores": 5}),
    max_default_context=4096,  # each forward pass attends over the whole compiled length, however short the text
    # Its KV cache for a sliding window wraps around and cannot be rolled back. The option num_devices shards a model.
    lacks=(Feature.INT8, Feature.RECURRENT, Feature.SLIDING_WINDOW, Feature.HIDDEN_STATES, Feature.TENSOR_PARALLEL),
)

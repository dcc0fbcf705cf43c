"""Intel Gaudi."""

import functools
from typing import Any

from outrider.devices.family import Family, Feature, RankSetup, count_accel_nodes, is_importable
from outrider.models.checkpoint import ModelSpec

_DRIVER, _PACKAGE = "habanalabs", "habana_frameworks"


class HpuFamily(Family):
    def create_runner(self, spec: ModelSpec, config: Any) -> Any:
        from outrider.devices.hpu.bridge import Bridge
        from outrider.devices.hpu.runner import HpuRunner

        return HpuRunner(spec, config, Bridge())

    def create_head_runner(self, spec: ModelSpec, head: Any, target_config: Any) -> Any:
        from outrider.devices.hpu.bridge import Bridge
        from outrider.devices.hpu.draft_head import HpuHeadRunner

        return HpuHeadRunner(spec, head, Bridge())

    def prepare_rank(self, spec: ModelSpec, config: Any) -> RankSetup:
        from outrider.devices.hpu.bridge import Bridge
        from outrider.devices.hpu.runner import HpuRunner

        bridge = Bridge()
        return bridge.prepare_ranks(spec.tp_size), functools.partial(HpuRunner, spec, config, bridge)


FAMILY = HpuFamily(
    resource="HPU",
    count_cards=lambda: count_accel_nodes(_DRIVER) if is_importable(_PACKAGE) else 0,
    find_obstacle=lambda: None if is_importable(_PACKAGE) else f"Intel's {_PACKAGE} is not installed",
    torch_device="hpu",
    lacks=(Feature.INT8, Feature.RECURRENT, Feature.EXPERTS),  # experts have shapes that depend on the tokens
)

"""The CPU backend."""

from typing import Any

from outrider.devices.family import Family
from outrider.models.checkpoint import ModelSpec


class CpuFamily(Family):
    def create_backend(self, spec: ModelSpec, config: Any) -> Any:
        from outrider.devices.cpu.backend import create

        return create(spec, config)


FAMILY = CpuFamily(torch_device="cpu")

"""One folder for each device family. A vendor's packages are imported only when its backend is loaded."""

import importlib
from typing import TYPE_CHECKING, Any

from outrider.devices.family import Family
from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.backend import Backend

HOST = "cpu"  # the family that every machine has
# In the order that `device="auto"` prefers.
FAMILIES: dict[str, Family] = {
    name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in ("cuda", "hpu", "qaic", HOST)
}


def load_backend(spec: ModelSpec, config: Any) -> "Backend":
    return importlib.import_module(f"{__name__}.{spec.device}.backend").create(spec, config)

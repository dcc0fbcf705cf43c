"""One folder for each device family. A family's packages are imported only when it is used."""

import importlib
from typing import TYPE_CHECKING, Any

from outrider.models.checkpoint import ModelSpec

if TYPE_CHECKING:
    from outrider.models.backend import Backend

FAMILIES = ("cpu",)


def load_backend(spec: ModelSpec, config: Any) -> "Backend":
    return importlib.import_module(f"{__name__}.{spec.device}.backend").create(spec, config)

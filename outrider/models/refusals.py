"""How a model that Outrider cannot run is refused."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from outrider.errors import ConfigError, ServiceError
from outrider.models.checkpoint import ModelSpec
from outrider.models.swapping import RotaryTable


def refusal(spec: ModelSpec, config: Any, reason: object) -> ConfigError:
    return ConfigError(f"Outrider cannot run {spec.checkpoint.source} ({config.model_type}) on {spec.device}: {reason}")


@contextlib.contextmanager
def refusing(spec: ModelSpec, config: Any) -> Iterator[None]:
    """Wraps the checks and first forward passes of an HF model, where an unknown architecture can fail in any way."""
    try:
        yield
    except ConfigError as error:
        raise refusal(spec, config, error) from error
    except (ServiceError, torch.OutOfMemoryError):
        raise
    except (TypeError, AttributeError, ValueError, LookupError, AssertionError, RuntimeError) as error:
        part = "rotary embedding" if isinstance(getattr(error, "obj", None), RotaryTable) else "layers"
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        reason = f"this architecture is not supported: it uses its {part} in a way that Outrider does not know"
        raise refusal(spec, config, f"{reason} (a trial pass ended in {cause})") from error

"""NVIDIA and AMD GPUs."""

import functools
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from outrider.devices.family import Family
from outrider.models.checkpoint import ModelSpec

MEMORY_SHARE = 0.9


def _is_built_for_gpus() -> bool:
    """Reads torch's record of its build, which takes no time, unlike importing it."""
    torch = importlib.util.find_spec("torch")
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py"))) if torch and torch.origin else {}
    return bool(build.get("cuda") or build.get("hip"))


def _has_driver() -> bool:
    return any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))  # NVIDIA, AMD, WSL


@functools.cache
def _count_cards() -> int:
    """Torch knows which cards its build and the visibility variables admit. A child keeps it out of this process."""
    if not (_has_driver() and _is_built_for_gpus()):
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    asked = subprocess.run(command, capture_output=True)
    return 0 if asked.returncode else int(asked.stdout.split()[-1])


def _find_obstacle() -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1" or _count_cards():
        return None
    return "torch sees no GPU" if _is_built_for_gpus() else "this build of torch has neither CUDA nor ROCm"


def _ray_environment() -> dict[str, str]:
    environment = {"TRITON_HOME": os.environ.get("TRITON_HOME") or str(Path.home())}  # keeps compiled kernels
    # Ray refuses ROCm's lower variable alone. HIP numbers the cards that it admits from 0.
    if (admitted := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None and "HIP_VISIBLE_DEVICES" not in os.environ:
        every = ",".join(str(index) for index, card in enumerate(admitted.split(",")) if card)
        environment["HIP_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", every)
    return environment


class CudaFamily(Family):
    def create_backend(self, spec: ModelSpec, config: Any) -> Any:
        from outrider.devices.cuda.backend import create

        return create(spec, config)


FAMILY = CudaFamily(
    resource="GPU",
    count_cards=_count_cards,
    find_obstacle=_find_obstacle,
    has_divisible_cards=True,
    ray_environment=_ray_environment,
    memory_share=MEMORY_SHARE,
    torch_device="cuda",
    training_device="cuda",
    max_num_batched_tokens=2048,
)

"""A program that compiles the kernels for cards without having them, and prints what it finds as JSON.

The kernels get their arguments from the backend's own code, at the shapes of an 8B Llama.
"""

import itertools
import json
import re
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from outrider.devices.cuda import cache
from outrider.devices.cuda.backend import CudaBackend
from outrider.devices.cuda.kernels import common, matmul, rowwise
from outrider.models.backend import AttentionSpec
from outrider.models.recurrence import Recurrence
from outrider.sampling.sample import SamplingMetadata
from tests.devices.cuda.support import META, MetaCard, launches_go_to

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# Parameters of a channel, depth, input width, heads and groups, for 4096 channels.
SCANS = {
    "conv_silu": (5, 3, 4096),
    "selective": (17, 16, 8224),
    "scalar_decay": (3, 128, 6208, 64, 8),
    "delta": (2, 128, 8256, 32, 16),
}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def use_products(num_rows, dtype):
    for int8 in (False, True):
        backend = CudaBackend(META, dtype, int8)
        backend.linear(empty(4096, 4096, dtype=dtype), empty(4096) if int8 else None).parts(empty(num_rows, 4096))
    kv_cache = backend.new_cache([AttentionSpec(32, 8, 128, 0.1, 4096, 50.0)], 9000 + num_rows, 1 << 17)
    norm, angles = backend.norm(empty(128), None, 1e-5, False), empty(1 << 17, 128)
    kv_cache.attend_parts(0, empty(num_rows, 4, 6144), dtype, (norm, norm), (angles, angles))


def use_others(num_rows, dtype):
    backend = CudaBackend(META, dtype)
    backend.norm(empty(4096), empty(4096), 1e-5, True).of_sum(empty(num_rows, 4, 4096), dtype, empty(num_rows, 4096))
    rowwise.activate(empty(num_rows, 1, 2 * 14336), "silu", dtype, gated=True)
    for kind, (num_parameters, *shape) in SCANS.items():
        recurrence = Recurrence(kind, empty(4096, num_parameters), *shape)
        backend.new_states([recurrence], 4).scan(0, empty(num_rows, recurrence.input_width))
    backend.keep_logits(empty(num_rows, 128256)).sample([SamplingMetadata(0, None, num_rows)] * num_rows, None)


def compile_for(model_info, dtype, *uses):
    target = GPUTarget(*TARGETS[model_info])
    common.IS_ROCM = target.backend == "hip"
    driver.set_active(
        mock.Mock(**{"get_current_device.return_value": model_info, "get_current_target.return_value": target})
    )
    found = {}

    def compile_(kernel, grid, arguments, options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        code = compiled.asm["amdgcn" if common.IS_ROCM else "ptx"]
        found[compiled.hash] = {
            "name": compiled.name,
            "shared_bytes": compiled.metadata.shared,
            "matrix_instructions": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|v_mfma)\S*", code))),
            "copies_ahead": "cp.async" in code,
        }

    def run(*row_counts):
        for num_rows, use in itertools.product(row_counts, uses):
            use(num_rows, dtype)

    with (
        MetaCard(),
        launches_go_to(compile_),
        mock.patch.object(matmul, "_sums_alike"),
        mock.patch.object(cache, "_sums_alike"),
    ):
        run(3, 70, 600)
        first = dict(found)
        run(1, 16, 17, 256, 700)
    return {"kernels": list(first.values()), "num_recompiled": len(found) - len(first)}


if __name__ == "__main__":
    report = {model_info: compile_for(model_info, torch.bfloat16, use_products, use_others) for model_info in TARGETS}
    print(json.dumps(report | {"float32": compile_for("sm_90", torch.float32, use_products)}))

"""Runs the suite and the benchmark, and shows what they find."""

import dataclasses
import functools
import importlib.metadata
import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from transformers.utils import logging as transformers_logging

from outrider.conformance import shapes, timing
from outrider.conformance.subject import NonconformityError, NotApplicableError, Subject
from outrider.conformance.suite import CHECKS
from outrider.devices import FAMILIES
from outrider.errors import OutriderError

Json = dict[str, Any]

_REPORTED_PACKAGES = ("torch", "transformers", "numpy", "numba")
_scratch_folder = functools.partial(tempfile.TemporaryDirectory, prefix="outrider-check")


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _REPORTED_PACKAGES}


def apart[Result](work: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """In a new process, since a card and its memory stay with a process until that ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quieten) as pool:
        return pool.submit(work, *arguments, **options).result()


def _quieten() -> None:
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()


def run_checks(device: str, dtype: str, names: Sequence[str], options: Json) -> list[Json]:
    results = []
    with _scratch_folder() as folder, Subject(device, dtype, Path(folder), **options) as subject:
        for name in names:
            started, (outcome, reason) = time.monotonic(), _outcome(CHECKS[name], subject)
            results.append({"check": name, "dtype": dtype, "outcome": outcome, "reason": reason})
            print(f"{outcome:8}{name:20}{dtype:10}{time.monotonic() - started:6.1f} s  {reason}", flush=True)
    return results


def _outcome(check: Callable[[Subject], None], subject: Subject) -> tuple[str, str]:
    num_refusals = subject.num_refusals
    try:
        check(subject)
    except NotApplicableError as error:
        return "skipped", str(error)
    except (NonconformityError, OutriderError) as error:
        return "failed", str(error)
    except Exception as error:
        traceback.print_exc()
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", "refused by name, as the family declares" if subject.num_refusals > num_refusals else ""


def run_benchmark(device: str, shape: str, placements: Sequence[str], bandwidth: float | None, options: Json) -> Json:
    """A placement that fails costs only its own figures."""
    family = FAMILIES[device]
    is_measured = bool(not bandwidth and family.torch_device and not family.is_emulated)
    if is_measured:
        bandwidth = apart(timing.measure_bandwidth, family.torch_device)
    with _scratch_folder() as folder:
        num_bytes = shapes.save_llama(Path(folder), shape)
        runs = {}
        for placement in placements:
            print(f"Timing the {shape} model with the placement {placement}", flush=True)
            try:
                timings = apart(timing.time_steps, folder, device=device, placement=placement, **options)
                runs[placement] = figures_of(timings, num_bytes, bandwidth)
            except Exception as error:
                runs[placement] = {"error": f"{type(error).__name__}: {error}"}
    limit = {"bandwidth_gb_per_second": bandwidth, "bandwidth_is_measured": is_measured}
    return {"shape": shape, "weights": "random", "bytes_read_in_a_pass": num_bytes, **limit, "placements": runs}


def figures_of(timings: timing.Timings, num_bytes: int, bandwidth: float | None) -> Json:
    plain, verify = timings.plain, timings.verify
    return dataclasses.asdict(timings) | {
        "tokens_per_second": 1e3 / plain.step_ms,
        "share_of_limit": num_bytes / (bandwidth * 1e6) / plain.step_ms if bandwidth else None,
        "verify_ratio": verify.pass_ms / plain.pass_ms,
        "plain_host_ms": plain.host_ms,
        "verify_host_ms": verify.host_ms,
    }


_ROWS = {
    "tokens_per_second": ("Plain decoding, one stream", "{:.1f} tokens/s"),
    "share_of_limit": ("  of the memory-bandwidth limit", "{:.0%}"),
    "verify_ratio": (f"A pass of {timing.VERIFY_ROWS} tokens against one", "{:.2f}x"),
    "plain_host_ms": ("Host time between plain passes", "{:.2f} ms"),
    "verify_host_ms": ("Host time between verify passes", "{:.2f} ms"),
}


def print_benchmark(report: Json) -> None:
    runs = report["placements"]
    print(f"\nLlama {report['shape']}, random weights: a pass reads {report['bytes_read_in_a_pass'] / 1e9:.3g} GB")
    if bandwidth := report["bandwidth_gb_per_second"]:
        origin = "measured" if report["bandwidth_is_measured"] else "as given"
        print(f"Memory bandwidth: {bandwidth:.0f} GB/s, {origin}")
    print(" " * 34 + "".join(f"{placement:>18}" for placement in runs))
    for key, (title, form) in _ROWS.items():
        cells = ("-" if run.get(key) is None else form.format(run[key]) for run in runs.values())
        print(f"{title:34}" + "".join(f"{cell:>18}" for cell in cells))
    for placement, run in runs.items():
        print(f"{placement}: {run.get('error') or run['numeric_class']}")

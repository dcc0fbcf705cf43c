"""`outrider check`."""

import importlib.util
import json
from collections import Counter
from collections.abc import Collection
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.cli.options import json_object
from outrider.config import Config
from outrider.errors import ConfigError, ServiceError

_DTYPES = ("float32", "bfloat16")
_PLACEMENTS = ("local", "fused", "split")


def check(
    device: Annotated[str, typer.Option(help="The device family. By default, this machine's accelerator.")] = "auto",
    device_options: Annotated[
        dict[str, Any] | None, typer.Option(parser=json_object, metavar="JSON", help="For every model.")
    ] = None,
    suite: Annotated[bool, typer.Option(help="Run the conformance suite.")] = True,
    only: Annotated[list[str] | None, typer.Option(help="Just this check. It can be repeated.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="The checks' models: float32, bfloat16, or both.")] = None,
    benchmark: Annotated[bool | None, typer.Option(help="Run the benchmark. By default, unless --only.")] = None,
    shape: Annotated[str | None, typer.Option(help="tiny, 135m, 1b or 8b. By default 8b if there is a card.")] = None,
    placement: Annotated[list[str] | None, typer.Option(help="To time. By default all, or local without Ray.")] = None,
    bandwidth: Annotated[
        float | None, typer.Option(min=1, help="Of the memory, in GB/s. By default, measured.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The results as JSON.")] = Path("check.json"),
) -> None:
    """Check that a device of this machine gives the right replies, and time it. It needs no model and no network."""
    from outrider.cluster.hardware import resolve_auto
    from outrider.devices import FAMILIES, HOST

    options = {role: {"device_options": device_options or {}} for role in ("scorer", "proposer")}
    config = Config.of(model="made here", device=device, placement="local", **options)
    device = resolve_auto(config, None).scorer.device or HOST
    if not output.parent.is_dir():
        raise ConfigError(f"the folder of {output} does not exist")

    from outrider.conformance import run, shapes
    from outrider.conformance.suite import CHECKS

    names, dtypes = _among("--only", only, CHECKS), _among("--dtype", dtype, _DTYPES)
    placements = _among("--placement", placement, _PLACEMENTS if importlib.util.find_spec("ray") else ["local"])
    family = FAMILIES[device]
    (shape,) = _among("--shape", [shape or ("8b" if family.count_cards() else "135m")], shapes.SHAPES)
    if benchmark is None:
        benchmark = not only and not family.is_emulated

    versions = run.versions()
    emulated = " (emulated: it has no card here)" if family.is_emulated else ""
    print(f"Device {device}{emulated}, with", ", ".join(map(" ".join, versions.items())), flush=True)
    report: dict[str, Any] = {"device": device, "is_emulated": family.is_emulated, "versions": versions, "checks": []}
    try:
        for each in dtypes if suite else ():
            report["checks"] += run.apart(run.run_checks, device, each, names, options)
        if benchmark:
            report["benchmark"] = run.run_benchmark(device, shape, placements, bandwidth, options)
            run.print_benchmark(report["benchmark"])
    except BrokenExecutor:
        raise ServiceError("the process that used the device has crashed") from None
    finally:
        output.write_text(json.dumps(report, indent=1))
    counts = Counter(result["outcome"] for result in report["checks"])
    print("".join(f"{count} {outcome}. " for outcome, count in counts.items()) + f"Wrote {output}")
    if counts["failed"] or any("error" in run for run in report.get("benchmark", {}).get("placements", {}).values()):
        raise ServiceError(f"the device {device} did not pass")


def _among(flag: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    """All that are known, if none is given."""
    if unknown := [name for name in given or () if name not in known]:
        raise ConfigError(f"{flag} takes {', '.join(known)} here, and not {unknown[0]!r}")
    return list(given or known)

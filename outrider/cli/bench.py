"""`outrider bench`."""

import asyncio
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.cli.options import build_service, with_model_options
from outrider.errors import ConfigError, ServiceError


@with_model_options
def bench(
    model_options: dict[str, Any],
    requests: Annotated[
        Path, typer.Option("--requests", "-i", help="JSON Lines of request bodies, each with an optional task.")
    ],
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible server to time, in place of MODEL.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="OUTRIDER_API_KEY", help="The key of that server.")] = None,
    concurrency: Annotated[list[int] | None, typer.Option("--concurrency", "-c", min=1, help="A run for each.")] = None,
    task: Annotated[list[str] | None, typer.Option(help="Only this task. It can be repeated.")] = None,
    per_task: Annotated[int | None, typer.Option(min=1, help="The most requests from each task.")] = None,
    skip: Annotated[int, typer.Option(min=0, help="Leave out this many at the start of each task.")] = 0,
    temperature: Annotated[float, typer.Option(min=0, help="For requests that set none.")] = 0.0,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The figures as JSON. The chart goes beside it.")
    ] = Path("bench.json"),
) -> None:
    """Time a model, a running service (--name) or any OpenAI-compatible server (--url)."""
    import aiohttp

    from outrider.batch.request_file import TaskRequest, read_jobs
    from outrider.bench import figures, report, targets, timing

    if url and model_options:
        raise ConfigError("give --url or a model, not both")
    if not output.parent.is_dir():
        raise ConfigError(f"the folder of {output} does not exist")
    jobs = read_jobs(requests, task or [], per_task, skip)
    jobs = [TaskRequest(job.task, job.path, {"temperature": temperature, "seed": 1} | job.body) for job in jobs]

    async def measure(target: targets.Target) -> dict[str, Any]:
        results: dict[str, Any] = {"model": await timing.warm_up(target, jobs), "runs": []}
        for count in concurrency or [1]:
            results["runs"].append(figures.figures_of(await timing.run(target, jobs, count)))
            report.print_run(results["runs"][-1])
            output.write_text(json.dumps(results, indent=1))
        return results

    async def measure_server(url: str) -> dict[str, Any]:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        ) as session:
            try:
                return await measure(targets.ServerTarget(session, url))
            except aiohttp.ClientError as error:
                raise ServiceError(f"cannot time the server at {url}: {error}") from None

    if url:
        results = asyncio.run(measure_server(url))
    else:
        with build_service(**model_options).open() as handle:
            results = asyncio.run(measure(targets.HandleTarget(handle)))
    report.draw_chart(results, output.with_suffix(".png"))
    print(f"Wrote {output} and {output.with_suffix('.png')}")
    if any(run["errors"] for run in results["runs"]):
        raise ServiceError("some requests failed, and count in no figure")

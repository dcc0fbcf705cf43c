"""`outrider batch`."""

import asyncio
import re
import signal
import sys
from contextlib import closing
from typing import Annotated, Any

import typer

from outrider.cli.options import Service, with_fields, with_service
from outrider.errors import ServiceError
from outrider.sampling_params import SamplingParams


@with_service
@with_fields("sampling", SamplingParams, panel="Sampling, for lines that do not set it")
def batch(
    service: Service,
    sampling: dict[str, Any],
    input_url: Annotated[str, typer.Option("--input", "-i", help="A JSON Lines file: a path or a URL.")],
    output_url: Annotated[str, typer.Option("--output", "-o", help="A file, or the URL of a folder for parts.")],
    shard: Annotated[str, typer.Option(metavar="I/N", help="Take every Nth request, starting at I, from 0.")] = "0/1",
) -> None:
    """Answer a file of requests. The same command resumes a job that was interrupted.

    With --name and no MODEL, it runs on that running service.
    """
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise typer.BadParameter("must be I/N with I from 0 to N - 1, such as 0/4", param_hint="--shard")
    defaults = SamplingParams.model_validate({"max_tokens": None} | sampling).model_dump(include=set(sampling))

    from outrider.batch.backlog import Shard
    from outrider.batch.job import Job

    job = Job(input_url, output_url, Shard(int(match[1]), int(match[2])), defaults)
    with closing(job), service.open() as handle:
        signal.signal(signal.SIGTERM, _leave)  # replaces Ray's
        try:
            summary = job.run(handle)
        except ServiceError as error:
            raise ServiceError(f"{error}. Finished results are kept, and the same command resumes the job") from None
    print(f"{summary}\nOutput: {output_url}", file=sys.stderr)


def _leave(signal_number: int, _frame: object) -> None:
    """Exits between tasks rather than inside one, so that the job closes and saves its last results."""
    try:
        asyncio.get_running_loop().call_soon_threadsafe(sys.exit, 128 + signal_number)
    except RuntimeError:
        sys.exit(128 + signal_number)

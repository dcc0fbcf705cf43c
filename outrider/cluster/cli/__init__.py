"""The `outrider` command. Each subcommand imports what is slow only when it runs."""

import sys

import typer
from pydantic import ValidationError

from outrider.cluster.cli.batch import batch
from outrider.cluster.cli.bench import bench
from outrider.cluster.cli.check import check
from outrider.cluster.cli.generate import generate
from outrider.cluster.cli.manage import status, stop
from outrider.cluster.cli.serve import serve
from outrider.cluster.cli.train import train
from outrider.errors import OutriderError, describe_invalid

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (generate, serve, batch, bench, train, check, status, stop):
    app.command()(command)


@app.callback()
def _describe() -> None:
    """Speculative decoding on Ray that never changes a reply."""


def main() -> None:
    try:
        app()
    except ValidationError as error:
        sys.exit(f"error: {describe_invalid(error)}")
    except OutriderError as error:
        sys.exit(f"error: {error}")

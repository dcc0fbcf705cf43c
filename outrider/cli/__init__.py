"""The `outrider` command. Each subcommand imports what is slow only when it runs."""

import sys

import typer
from pydantic import ValidationError

import outrider
from outrider.cli.batch import batch
from outrider.cli.bench import bench
from outrider.cli.check import check
from outrider.cli.generate import generate
from outrider.cli.manage import status, stop
from outrider.cli.serve import serve
from outrider.cli.train import train
from outrider.errors import OutriderError, describe_invalid

app = typer.Typer(help=outrider.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (generate, serve, batch, bench, train, check, status, stop):
    app.command()(command)


def main() -> None:
    try:
        app()
    except ValidationError as error:
        sys.exit(f"error: {describe_invalid(error)}")
    except OutriderError as error:
        sys.exit(f"error: {error}")

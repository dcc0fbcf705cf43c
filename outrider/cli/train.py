"""`outrider train`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.options import with_config
from outrider.config import Config
from outrider.drafters.spec import LEARNED_METHODS

Method = enum.StrEnum("Method", LEARNED_METHODS)  # type: ignore[misc]


@with_config
def train(
    config: Config,
    data: Annotated[
        list[Path], typer.Option(help="JSON Lines of request bodies, or a batch job's input. It can be repeated.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the drafter.")],
    method: Annotated[Method, typer.Option(help="The kind of draft head.")] = Method("eagle3"),  # noqa: B008
    epochs: Annotated[int, typer.Option(min=1, help="Times through the answers.")] = 3,
    answers_per_request: Annotated[
        int | None, typer.Option(min=1, max=64, help="By default up to 8, for about 2,000 in all.")
    ] = None,
    work_dir: Annotated[
        Path | None, typer.Option(help="For answers, hidden states and progress. By default OUT/work.")
    ] = None,
) -> None:
    """Train a drafter for a model on its own answers. Run it again to resume."""
    from outrider.training import run

    if config.placement == "auto" and not config.address:
        config = config.model_copy(update={"placement": "local"})
    run.train(config, method.value, data, out, work_dir or out / "work", epochs, answers_per_request)

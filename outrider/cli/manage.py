"""`outrider status` and `outrider stop`."""

import json
from typing import Annotated, Any

import typer

from outrider.errors import OutriderError

Address = Annotated[str | None, typer.Option(help="The Ray cluster.", show_default="RAY_ADDRESS, or this machine's")]


def status(
    name: Annotated[str | None, typer.Argument(help="A named service. By default, all of them.")] = None,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object for each service.")] = False,
) -> None:
    """Show a service's actors, queue, cache use and acceptance."""
    from outrider.cluster import remote
    from outrider.llm import connect

    names = [name] if name else remote.list_names(address)
    if not names:
        typer.echo("No service is running on this Ray cluster.", err=True)
    has_failed = False
    for each in names:
        try:
            with connect(each, address) as handle:
                report = {"name": each, **handle.status()}
        except OutriderError as error:  # one broken service must not hide the others
            typer.echo(f"error: {each}: {error}", err=True)
            has_failed = True
        else:
            print(json.dumps(report)) if as_json else _show(report)
    raise typer.Exit(int(has_failed))


def stop(name: Annotated[str, typer.Argument(help="A named service.")], address: Address = None) -> None:
    """Stop a named service and free its actors. Its running requests fail."""
    from outrider.cluster import remote

    remote.stop(name, address)
    print(f"Stopped {name}.")


def _show(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    requests, cache, totals, drafts = (report[key] for key in ("requests", "cache", "totals", "speculation"))
    actors = Table("Actor", "Node", "Device", "PID", box=None, pad_edge=False)
    for actor in report["actors"]:
        actors.add_row(*(str(actor[key]) for key in ("address", "node", "device", "pid")))
    lines = [
        f"Requests:   {requests['running']} running, {requests['waiting']} waiting",
        f"Cache:      {_share(cache['used_blocks'], cache['blocks'])} blocks in use",
        f"Tokens:     {totals['prompt_tokens']} prompt, {totals['generation_tokens']} generated",
        f"Acceptance: {_share(drafts['accepted_tokens'], drafts['draft_tokens'])} draft tokens",
        *(f"  {source}: {_share(of['accepted'], of['drafted'])}" for source, of in drafts["by_source"].items()),
    ]
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{report['name']}: {report['model']} ({report['numeric_class']})", soft_wrap=True)
    console.print(actors, *lines, sep="\n", end="\n\n")


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / max(whole, 1):.0%})"

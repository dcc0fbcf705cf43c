"""`outrider serve`."""

import signal
import sys
from typing import Annotated, Literal

import typer

from outrider.cli.options import Service, with_service
from outrider.errors import ConfigError

_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8000


@with_service
def serve(
    service: Service,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="0 picks a free port.", show_default=str(_DEFAULT_PORT))
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Any address but loopback needs a key.", show_default=_DEFAULT_HOST)
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="OUTRIDER_API_KEY", help="Clients must send this as a bearer token.")
    ] = None,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 300,
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"], typer.Option(help="`priority` lets any client go first, with a priority below 0.")
    ] = "fcfs",
) -> None:
    """Serve the OpenAI API, or leave a named service running on a Ray cluster.

    MODEL with --name and no --port starts the service and exits. --name without MODEL serves a running one.
    """
    if service.config and service.name and port is None and host is None:
        with service.open() as handle:
            print(f"The service {service.name} is running {handle.info.model_name}.")
            print(f"`outrider stop {service.name}` ends it.", file=sys.stderr)
        return
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ConfigError("the API key is empty, or starts or ends with whitespace")

    from outrider.server import server

    listener = server.bind(host or _DEFAULT_HOST, _DEFAULT_PORT if port is None else port, api_key)
    with listener, service.open() as handle:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # replaces Ray's, and runs once drained
        server.serve(handle, listener, api_key, drain_seconds, scheduling_policy == "priority")

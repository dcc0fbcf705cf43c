"""Runs the HTTP API on a socket."""

import contextlib
import gc
import ipaddress
import socket
import sys

import uvicorn

from outrider.chat import Chat
from outrider.client.handle import Handle
from outrider.errors import ConfigError, InvalidRequestError
from outrider.sampling_params import SamplingParams
from outrider.server.app import create_app
from outrider.structured_outputs import StructuredOutputsParams

_KEEP_ALIVE_SECONDS = 75  # above that of clients and load balancers, so that they close an idle connection first


def bind(host: str, port: int, api_key: str | None) -> socket.socket:
    """Done before the model loads, so that a bad address fails at once. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not api_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(f"{host} is not a loopback address, so it needs --api-key or OUTRIDER_API_KEY")
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def serve(
    handle: Handle, listener: socket.socket, api_key: str | None, drain_seconds: int, honours_priority: bool
) -> None:
    """After SIGTERM or SIGINT it lets running requests finish, and then raises that signal again."""
    config = uvicorn.Config(
        create_app(handle, api_key, honours_priority),
        ws="none",
        lifespan="off",
        server_header=False,
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    _warm_up(handle)
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    print(f"Serving {handle.info.model_name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
    gc.freeze()  # a full collection over the imported modules would pause every stream
    try:
        uvicorn.Server(config).run([listener])
    finally:
        gc.unfreeze()  # or else extension modules report leaks at exit


def _warm_up(handle: Handle) -> None:
    """Loads the tokenizer, the template and the grammar library now, so that no request waits for them."""
    handle.input_processor.tokenize(handle.input_processor.vocabulary.text_of(0))
    with contextlib.suppress(InvalidRequestError):  # a model may have no template
        handle.input_processor.prepare(Chat(messages=[{"role": "user", "content": "Hi"}]), None)
    constrained = SamplingParams(max_tokens=3, structured_outputs=StructuredOutputsParams(regex=".{9}"))
    list(handle.run([handle.input_processor.prepare({"prompt_token_ids": [0]}, constrained)]))

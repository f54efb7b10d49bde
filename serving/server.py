"""Runs the application on uvicorn, until a signal."""

import logging
import signal
import socket

import uvicorn

from moeforge.runtime.engine import Engine
from moeforge.serving.access import is_loopback
from moeforge.serving.app import create_app
from moeforge.serving.connection import stall_guarded
from moeforge.serving.errors import ServeError
from moeforge.serving.options import KEY_VARIABLE, Options

# Longer than the 5 seconds for which OpenAI's client keeps an idle connection, so that the client closes first.
KEEP_ALIVE_SECONDS = 75

log = logging.getLogger(__name__)


def bind(host: str, port: int, options: Options) -> socket.socket:
    """The socket refuses connections until a server listens on it."""
    try:
        # With the protocol spelled out, without which asyncio leaves Nagle's algorithm on and tokens arrive late.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ServeError(f'--host "{host}" is not an address or a known name ({error}).') from error
    if not options.api_key and not is_loopback(str(address[0])):
        raise ServeError(f"Other machines could reach {host}, so it needs an API key. Set {KEY_VARIABLE}.")
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise ServeError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Give another --host or --port."
        ) from error
    return listener


def create_server(engine: Engine, options: Options, drain_seconds: int) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(engine, options),
        # A little later than a request gives up on its client, so that the request is counted as dropped.
        http=stall_guarded(options.client_timeout + 0.5),
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,  # it would hold the query string, which is the client's text
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)


def serve(engine: Engine, listener: socket.socket, options: Options, drain_seconds: int) -> None:
    """On SIGTERM or SIGINT it takes no more requests, finishes the open ones, and returns."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    server = create_server(engine, options, drain_seconds)
    for ending in (signal.SIGTERM, signal.SIGINT):
        signal.signal(ending, server.handle_exit)  # uvicorn raises the signal again once it has drained
    listener.listen()
    host, port = listener.getsockname()[:2]
    print(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
    log.info("Serving %s with %d rows of %d tokens.", engine.bundle.folder, engine.rows, engine.context)
    server.run([listener])

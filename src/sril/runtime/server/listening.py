"""The socket, and running the application on it until a signal asks it to stop."""

import re
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from sril.errors import SrilError
from sril.runtime.server.guard import is_loopback

_SECONDS_TO_FINISH_REQUESTS = 30


def listen(host: str, port: int, token: str | None) -> socket.socket:
    """Port 0 takes any free port. Only a server with a token may face the network."""
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise SrilError("a token is one or more ASCII letters, digits and signs, with no spaces")
    if token is None and not is_loopback(host):
        raise SrilError(
            f"other machines could reach {host!r}, so the server needs a token; "
            "set SRIL_TOKEN to a long random secret"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        advice = "choose another --host or --port"
        raise SrilError(f"cannot listen: {error.strerror}; {advice}") from None
    # Connections inherit this. Without it, each answer's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def new_server(app: ASGIApp) -> uvicorn.Server:
    """Its `run` takes a list of sockets. Setting `should_exit` stops it."""
    return uvicorn.Server(
        uvicorn.Config(
            app,
            ws="none",
            log_level="warning",
            server_header=False,
            # Clients and proxies must drop an idle connection first, or a request may be lost.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH_REQUESTS,
        )
    )


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until Ctrl-C or SIGTERM, then answer the requests in hand and return."""
    server = new_server(app)
    # uvicorn raises the signal again once it has stopped, which by default would kill the process.
    stops = (signal.SIGINT, signal.SIGTERM)
    handlers = {stop: signal.signal(stop, server.handle_exit) for stop in stops}
    try:
        server.run([listener])
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)

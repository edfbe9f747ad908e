"""Who may use the server: not a web page from elsewhere, and nobody without the token."""

import secrets
from collections.abc import Callable
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sril.runtime.server.refusals import Refusal

_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    """Judged by its spelling alone: whoever owns another name can point it at this machine."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """ASGI middleware. `is_public` picks the paths that need no token: files, never data."""

    def __init__(self, app: ASGIApp, token: str | None, is_public: Callable[[str], bool]) -> None:
        self._app, self._token, self._is_public = app, token, is_public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        refusal = self._refusal(Headers(scope=scope), scope["path"])
        return await (refusal.response() if refusal else self._app)(
            scope, receive, send_with_headers
        )

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # A page that points its own name at this machine sends that name, and has no token.
        if self._token is None and not is_loopback(_without_port(host)):
            advice = "call it as localhost, or start it with a token"
            return Refusal(403, f"this server does not answer to the name {host!r}; {advice}")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return Refusal(403, f"a web page from {origin} may not use this server")
        if self._token is None or self._is_public(path):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.strip().encode(), self._token.encode())
        if scheme.lower() == "bearer" and matches:
            return None
        message = "send the server's token, as the header 'Authorization: Bearer TOKEN'"
        return Refusal(401, message, {"WWW-Authenticate": "Bearer"})


def _without_port(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""

"""Decides who gets an answer, and tells browsers to trust nothing but this server's own files.

The token travels only in the Authorization header. A cookie would not do: a browser sends the
cookies of localhost to every port, and so to any other user's server on a shared login node.
"""

import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

CHALLENGE = {"WWW-Authenticate": 'Bearer realm="ftbus"'}

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_PORT = re.compile(r":\d*$")


def has_token(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(), token.encode())
    return matches and scheme.lower() == "bearer"


class BrowserDefences:
    """Adds the security headers to every answer, and refuses a Host that is not this server's.

    A foreign site can point its own DNS name at this address, and so become the same origin. It
    cannot do that with an IP address, so every address is allowed.
    """

    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        self._app = app
        self._hosts = set(map(_host_name, ("localhost", socket.gethostname(), *hosts)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                is_static = scope["path"].startswith("/static/")
                headers["Cache-Control"] = "no-cache" if is_static else "no-store"
            await send(message)

        app, host = self._app, _host_name(Headers(scope=scope).get("host", ""))
        if host not in self._hosts and not _is_address(host):
            advice = "ftbus web does not answer to this name. Start it with --allow-host NAME.\n"
            app = PlainTextResponse(advice, 421)
        await app(scope, receive, send_with_headers)


def _host_name(host: str) -> str:
    return _PORT.sub("", host).strip("[]").removesuffix(".").lower()


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True

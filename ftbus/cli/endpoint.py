"""The HTTP side of `--metrics`.

prometheus-client's own server answers from threads. This one answers from the event loop, so a
collector sees no state in mid-change, and an answer proves that the loop turns.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from http import HTTPStatus
from importlib.metadata import version

import prometheus_client as prometheus

from ftbus.cli.serving import Address
from ftbus.errors import BusError

log = logging.getLogger(__name__)

_REQUEST_S = 10.0
_REQUEST_BYTES = 16 * 1024
_MOST_CONNECTIONS = 32
# The classic format, which every scraper reads.
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Endpoint:
    def __init__(self, daemon: str, obstacle: Callable[[], str | None]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self._obstacle = obstacle
        self._connections: dict[asyncio.StreamWriter, None] = {}  # the oldest first
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus.ProcessCollector(registry=registry)
        build = prometheus.Info("ftbus_build", "What is running.", registry=registry)
        build.info({"daemon": daemon, "version": version("ftbus")})
        ready = prometheus.Gauge("ftbus_ready", "1 while it can do its work.", registry=registry)
        ready.set_function(lambda: obstacle() is None)

    async def listen(self, address: Address) -> asyncio.Server:
        try:
            server = await asyncio.start_server(self._serve, *address, limit=_REQUEST_BYTES)
        except (OSError, UnicodeError) as error:
            raise BusError(f"cannot serve --metrics on {address}: {error}") from None
        log.info("metrics at http://%s/metrics", Address(*server.sockets[0].getsockname()[:2]))
        return server

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections[writer] = None
        if len(self._connections) > _MOST_CONNECTIONS:
            # The oldest goes, or idle connections could fail a liveness probe.
            self._drop(next(iter(self._connections)))
        # Before Python 3.13, asyncio logs a traceback for a handler that ends as cancelled.
        endings = (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError)
        try:
            with contextlib.suppress(*endings):
                async with asyncio.timeout(_REQUEST_S):
                    writer.write(self._response(await reader.readuntil(b"\r\n\r\n")))
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._drop(writer)

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._connections.pop(writer, None)
        writer.transport.abort()

    def _response(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        status, body = self._answer(method, rest.partition(b" ")[0].partition(b"?")[0])
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {_CONTENT_TYPE}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)

    def _answer(self, method: bytes, path: bytes) -> tuple[HTTPStatus, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.NOT_IMPLEMENTED, b"only GET and HEAD\n"
        match path:
            case b"/metrics":
                return HTTPStatus.OK, prometheus.generate_latest(self.registry)
            case b"/healthz":
                return HTTPStatus.OK, b"alive\n"
            case b"/readyz":
                if obstacle := self._obstacle():
                    return HTTPStatus.SERVICE_UNAVAILABLE, f"{obstacle}\n".encode()
                return HTTPStatus.OK, b"ready\n"
        return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"

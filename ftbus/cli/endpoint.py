"""The HTTP server behind `--metrics`.

prometheus-client's own server answers from threads. This one answers from the event loop, so a
collector never sees a state that is half changed, and an answer proves that the loop runs.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from http import HTTPStatus
from importlib.metadata import version

import prometheus_client as prometheus

from ftbus.cli.options import ListenAddress
from ftbus.errors import BusError

log = logging.getLogger(__name__)

_REQUEST_TIMEOUT_S = 10.0
_MAX_REQUEST_BYTES = 16 * 1024
_MAX_CONNECTIONS = 32
_ACCEPTS_PER_TURN = 8
_BACKLOG = 4096
# The classic format, which every scraper reads.
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class MetricsServer:
    """Answers /metrics, /healthz and /readyz, with one request on each connection.

    It holds the registry that it serves, and the open connections, whose number it limits.
    """

    def __init__(self, daemon: str, why_not_ready: Callable[[], str | None]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self._why_not_ready = why_not_ready
        self._connections: dict[asyncio.StreamWriter, None] = {}  # the oldest first
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus.ProcessCollector(registry=registry)
        build = prometheus.Info("ftbus_build", "What is running.", registry=registry)
        build.info({"daemon": daemon, "version": version("ftbus")})
        ready = prometheus.Gauge("ftbus_ready", "1 while it can do its work.", registry=registry)
        ready.set_function(lambda: why_not_ready() is None)

    async def listen(self, address: ListenAddress) -> asyncio.Server:
        try:
            server = await asyncio.start_server(
                self._serve, *address, limit=_MAX_REQUEST_BYTES, backlog=_ACCEPTS_PER_TURN
            )
        except (OSError, UnicodeError) as error:
            raise BusError(f"cannot serve --metrics on {address}: {error}") from None
        # asyncio accepts a whole backlog at each turn, several turns before `_serve` can drop any.
        # So it is told of a short one, and a flood waits in the kernel, where it takes no files.
        for listening in server.sockets:
            with listening.dup() as duplicate:
                duplicate.listen(_BACKLOG)
        bound = ListenAddress(*server.sockets[0].getsockname()[:2])
        log.info("metrics at http://%s/metrics", bound)
        return server

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections[writer] = None
        if len(self._connections) > _MAX_CONNECTIONS:
            # Drop the oldest, not the newest, or idle connections could fail a liveness probe.
            self._drop(next(iter(self._connections)))
        # Before Python 3.13, asyncio logs a traceback for a handler that ends as cancelled.
        endings = (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError)
        try:
            with contextlib.suppress(*endings):
                async with asyncio.timeout(_REQUEST_TIMEOUT_S):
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
        status, body = self._route(method, rest.partition(b" ")[0].partition(b"?")[0])
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {_CONTENT_TYPE}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)

    def _route(self, method: bytes, path: bytes) -> tuple[HTTPStatus, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.NOT_IMPLEMENTED, b"only GET and HEAD\n"
        match path:
            case b"/metrics":
                return HTTPStatus.OK, prometheus.generate_latest(self.registry)
            case b"/healthz":
                return HTTPStatus.OK, b"alive\n"
            case b"/readyz":
                if reason := self._why_not_ready():
                    return HTTPStatus.SERVICE_UNAVAILABLE, f"{reason}\n".encode()
                return HTTPStatus.OK, b"ready\n"
        return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"

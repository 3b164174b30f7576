"""Lets systemd, Kubernetes probes and Prometheus see how a daemon is doing.

A daemon counts as alive while its event loop runs, since a stuck loop is all that a restart mends:
it would not bring back a broker, or free a lease that another copy holds. A daemon counts as ready
while it can do its work.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ftbus.cli import systemd
from ftbus.cli.options import ListenAddress, listen_address

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

NO_BROKER = "waiting for a broker"


MetricsAddress = Annotated[
    Any,  # a ListenAddress or None; Typer would read a tuple as two arguments
    typer.Option(
        "--metrics",
        parser=listen_address,
        metavar="HOST:PORT",
        help="Serve /metrics, /healthz and /readyz here, with no password. Default: off.",
    ),
]


class Service:
    """Runs a daemon's main coroutine together with the watchdog and the `--metrics` server.

    It holds the daemon's readiness check and its Prometheus registry. Once it has started, the
    daemon sets the check and registers its collectors. Until then /readyz answers with `waiting`.
    """

    def __init__(
        self, daemon: str, address: ListenAddress | None, waiting: str = "starting"
    ) -> None:
        # Returns why the daemon cannot do its work just now, or None if it is ready.
        self.why_not_ready: Callable[[], str | None] = lambda: waiting
        # This is set only while the daemon runs with --metrics.
        # Collectors are called in the event loop.
        self.registry: CollectorRegistry | None = None
        self._daemon = daemon
        self._address = address
        self._tasks = asyncio.TaskGroup()
        self._background: list[asyncio.Task[None]] = []

    def run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in the background until the daemon ends. If it fails, so does the daemon."""
        self._background.append(self._tasks.create_task(work))

    async def run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._address is not None:
                from ftbus.cli.endpoint import MetricsServer  # it loads prometheus-client

                endpoint = MetricsServer(self._daemon, lambda: self.why_not_ready())
                stack.callback((await endpoint.listen(self._address)).close)
                self.registry = endpoint.registry
            async with self._tasks:
                self.run_in_background(systemd.feed_watchdog())
                # Let that task take systemd's variables before any child process inherits them.
                await asyncio.sleep(0)
                await main()
                for task in self._background:
                    task.cancel()

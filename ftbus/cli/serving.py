"""What every daemon offers to those who watch over it: systemd, probes and Prometheus.

A daemon is alive while its event loop turns, since a restart mends nothing else: not an absent
broker, and not a lease that another copy holds. It is ready while it can do its work.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ftbus.cli import systemd

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

NO_BROKER = "waiting for a broker"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(text: str) -> Address:
    match = re.fullmatch(r"\[?([A-Za-z0-9_.:%-]+)\]?:([0-9]{1,5})", text.strip())
    if not match or int(match[2]) > 65535:
        raise typer.BadParameter(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7430")
    return Address(match[1], int(match[2]))


MetricsAddress = Annotated[
    Any,  # an Address or None; Typer would read a tuple as two arguments
    typer.Option(
        "--metrics",
        parser=_address,
        metavar="HOST:PORT",
        help="Serve /metrics, /healthz and /readyz there, to anybody. Default: off.",
    ),
]


class Service:
    def __init__(self, daemon: str, address: Address | None, waiting: str = "starting") -> None:
        # Why the daemon cannot do its work just now, or None if it is ready.
        self.obstacle: Callable[[], str | None] = lambda: waiting
        # Set while it runs with --metrics. Collectors are called in the event loop.
        self.registry: CollectorRegistry | None = None
        self._daemon = daemon
        self._address = address
        self._tasks = asyncio.TaskGroup()
        self._beside: list[asyncio.Task[None]] = []

    def run_beside(self, work: Coroutine[Any, Any, None]) -> None:
        """Until the daemon ends."""
        self._beside.append(self._tasks.create_task(work))

    async def run(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._address is not None:
                from ftbus.cli.endpoint import Endpoint

                endpoint = Endpoint(self._daemon, lambda: self.obstacle())
                stack.callback((await endpoint.listen(self._address)).close)
                self.registry = endpoint.registry
            async with self._tasks:
                self.run_beside(systemd.feed_watchdog())
                await asyncio.sleep(0)  # it takes its variables before any child can inherit them
                await main()
                for task in self._beside:
                    task.cancel()

"""Runs a controller as a daemon, with its connection, readiness probe and metrics."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

import ftbus
from ftbus.cli.daemon import run_daemon
from ftbus.cli.options import ListenAddress
from ftbus.cli.serving import NO_BROKER, Service
from ftbus.cli.systemd import notify_started
from ftbus_agents.control.metrics import ControllerMetrics, update_metrics
from ftbus_agents.fleet.garbage import keep_collections_short

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


def serve_controller(
    name: str,
    work: Callable[[ftbus.Bus], Awaitable[None]],
    make_metrics: Callable[["CollectorRegistry"], ControllerMetrics],
    *,
    metrics: ListenAddress | None,
    url: str | None,
    credentials: Path | None,
) -> None:
    """Run `work` as a daemon, which is ready whenever it has a broker."""
    service = Service(name, metrics, NO_BROKER)

    async def main() -> None:
        notify_started()
        async with ftbus.connect(
            url, credentials=credentials, name=name, role="controller", timeout=None
        ) as bus:
            service.why_not_ready = lambda: None if bus.connected else NO_BROKER
            if service.registry:
                service.run_in_background(update_metrics(bus, make_metrics(service.registry)))
            await work(bus)

    keep_collections_short()
    run_daemon(service.run(main))

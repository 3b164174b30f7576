"""`ftbus notify`, which checks its URLs and runs a dispatcher for each."""

import asyncio
from importlib.util import find_spec
from typing import Annotated

import ftbus
from ftbus.cli.daemon import run_daemon
from ftbus.cli.options import CredentialsFile, Url, option
from ftbus.cli.serving import NO_BROKER, MetricsAddress, Service
from ftbus.cli.systemd import notify_started
from ftbus_agents.gateways.notify.destination import Destination
from ftbus_agents.gateways.notify.dispatcher import PAGES, Dispatcher


def notify(
    webhook: Annotated[
        list[str] | None, option("URL", "POST each page and its end there, as JSON; repeatable.")
    ] = None,
    alertmanager: Annotated[
        list[str] | None, option("URL", "Such as http://HOST:9093; repeat it for each replica.")
    ] = None,
    apprise: Annotated[
        list[str] | None,
        option("URL", "An Apprise URL, for chat, mail or PagerDuty; repeatable."),
    ] = None,
    metrics: MetricsAddress = None,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Send each page, and its end, to a webhook, to Alertmanager, or to chat, mail and PagerDuty.

    Other users can read a command line, so put a URL that holds a secret in the settings file.

    Example: ftbus notify --alertmanager http://localhost:9093
    """
    destinations = _destinations(webhook or [], alertmanager or [], apprise or [])
    # A key has its own role. Asking for one keeps the notifier off the node socket, where it would
    # see only its own user's jobs.
    role = None if credentials else "controller"
    service = Service("notify", metrics, NO_BROKER)

    async def main() -> None:
        notify_started()
        connecting = ftbus.connect(
            url, credentials=credentials, name="notify", role=role, timeout=None
        )
        async with connecting as bus, bus.watch(PAGES) as open_pages:
            await open_pages.changes()
            dispatchers = [Dispatcher(each, bus, open_pages) for each in destinations]
            service.why_not_ready = lambda: _why_not_ready(bus, dispatchers)
            if service.registry:  # only then is prometheus-client loaded
                from ftbus.gauges import CallbackCollector
                from ftbus_agents.gateways.notify.metrics import read_dispatchers

                service.registry.register(CallbackCollector(lambda: read_dispatchers(dispatchers)))
            await asyncio.gather(*(each.run() for each in dispatchers))

    run_daemon(service.run(main))


def _destinations(
    webhooks: list[str], alertmanagers: list[str], services: list[str]
) -> list[Destination]:
    if not (webhooks or alertmanagers or services):
        raise ftbus.InvalidInput("say where pages go: --webhook, --alertmanager or --apprise")
    if find_spec("httpx2") is None or (services and find_spec("apprise") is None):
        raise ftbus.BusError("the notifier needs httpx2 and Apprise: pip install 'ftbus[notify]'")
    from ftbus_agents.gateways.notify.http import Alertmanager, Webhook

    found: list[Destination] = [Webhook(url.strip()) for url in webhooks]
    found += [Alertmanager(url.strip()) for url in alertmanagers]
    if services:
        from ftbus_agents.gateways.notify.messaging import messaging_service

        found += [messaging_service(url.strip()) for url in services]
    return list({each.name: each for each in found}.values())


def _why_not_ready(bus: ftbus.Bus, dispatchers: list[Dispatcher]) -> str | None:
    if not bus.connected:
        return NO_BROKER
    failing = [each.destination.name for each in dispatchers if each.failure]
    return f"cannot deliver to {', '.join(failing)}" if failing else None

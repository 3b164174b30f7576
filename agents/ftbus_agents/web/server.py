"""Runs the HTTP server beside the tasks that follow the bus."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

import ftbus
from ftbus.cli.options import ListenAddress
from ftbus.cli.serving import NO_BROKER, Service
from ftbus.cli.systemd import notify_started
from ftbus_agents.web.app import create_app
from ftbus_agents.web.listener import BACKLOG, Listener
from ftbus_agents.web.live import LiveFleet
from ftbus_agents.web.settings import WebSettings
from ftbus_agents.web.webhook import AlertWebhook

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """Leaves signals to `run_daemon`, which stops every daemon in the same way."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(settings: WebSettings, bus: ftbus.Bus, service: Service) -> None:
    """Serve until cancelled."""
    live = LiveFleet(bus)
    webhook = AlertWebhook(live, settings.alert_expiry_s) if settings.alert_token else None
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each connection
    with Listener(settings.listen) as listener:
        server = _Server(_config(settings, create_app(settings, live, webhook, listener)))
        _announce(settings, ListenAddress(settings.listen.host, listener.getsockname()[1]))
        service.why_not_ready = lambda: None if live.is_current else NO_BROKER
        notify_started()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(live.feed.run())
            if webhook:
                tasks.create_task(webhook.run())
            tasks.create_task(_serve_until_cancelled(server, listener, live))


async def _serve_until_cancelled(server: _Server, listener: socket.socket, live: LiveFleet) -> None:
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:  # lets the requests under way finish
        live.is_closing = server.should_exit = True
        await asyncio.wait([serving])


def _config(settings: WebSettings, app: ASGIApp) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        backlog=BACKLOG,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=2,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise ftbus.InvalidInput(f"cannot load --tls-cert and --tls-key: {error}") from None
    return config


def _announce(settings: WebSettings, address: ListenAddress) -> None:
    if address.host in ("0.0.0.0", "::"):
        address = address._replace(host=socket.gethostname())
    url = f"{'https' if settings.tls_cert else 'http'}://{address}"
    log.info("listening on %s", url)
    if settings.prints_token:
        # A browser never sends what follows "#", so the token reaches no proxy's log.
        print(f"Open {url}/login#token={settings.token}", flush=True)

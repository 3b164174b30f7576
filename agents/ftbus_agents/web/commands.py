"""The command `ftbus web`."""

import secrets
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import ftbus
from ftbus.cli.daemon import run_daemon
from ftbus.cli.options import CredentialsFile, Url, listen_address, option, time_option
from ftbus.cli.serving import NO_BROKER, MetricsAddress, Service
from ftbus_agents.web.settings import WebSettings, read_token


def web(
    listen: Annotated[
        Any, option("HOST:PORT", "Beyond loopback, it needs TLS.", parser=listen_address)
    ] = "127.0.0.1:7440",
    token_file: Annotated[
        Path | None, option("FILE", "The viewers' token. Default: a new one, in a printed link.")
    ] = None,
    tls_cert: Annotated[Path | None, option("FILE", "A certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, option("FILE", "Its key, unless the chain has it.")] = None,
    behind_tls_proxy: Annotated[
        bool, typer.Option("--behind-tls-proxy", help="A proxy provides TLS, so serve plain HTTP.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, option("NAME", "Another DNS name by which it is reached; repeatable.")
    ] = None,
    alertmanager_token_file: Annotated[
        Path | None, option("FILE", "Take Alertmanager's webhook, with this token. Default: off.")
    ] = None,
    alert_expiry: Annotated[
        float, time_option("Close an alert that has not been repeated for this long.")
    ] = "12h",  # type: ignore[assignment]
    metrics: MetricsAddress = None,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Show the fleet in a browser, and serve the same data as JSON. Viewers can change nothing.

    Example: ftbus web
    """
    check_extra()
    from ftbus_agents.web.server import serve

    async def main() -> None:
        alert_token = None
        if alertmanager_token_file:
            alert_token = read_token(alertmanager_token_file, "--alertmanager-token-file")
        settings = WebSettings(
            listen,
            read_token(token_file, "--token-file") if token_file else secrets.token_urlsafe(24),
            prints_token=token_file is None,
            tls_cert=tls_cert,
            tls_key=tls_key,
            behind_tls_proxy=behind_tls_proxy,
            allowed_hosts=tuple(allow_host or ()),
            alert_token=alert_token,
            alert_expiry_s=alert_expiry,
        )
        # It listens even while no broker answers, so that it can say so.
        async with ftbus.connect(url, credentials=credentials, name="web", timeout=0) as bus:
            await serve(settings, bus, service)

    service = Service("web", metrics, NO_BROKER)
    run_daemon(service.run(main))


def check_extra() -> None:
    if not all(map(find_spec, ("starlette", "uvicorn", "jinja2"))):
        raise ftbus.BusError("the web view needs its extra: pip install 'ftbus[web]'")

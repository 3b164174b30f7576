"""`ftbus mqtt-bridge`, which checks its flags and runs the bridge as a daemon."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import ftbus
from ftbus.cli.daemon import run_daemon
from ftbus.cli.options import CredentialsFile, Url, option
from ftbus.cli.serving import MetricsAddress, Service
from ftbus.cli.systemd import notify_started
from ftbus_agents.gateways.mqtt.alarms import AllowedSpaces
from ftbus_agents.gateways.mqtt.settings import (
    PASSWORD_VARIABLE,
    BridgeSettings,
    ServerAddress,
    ServerSettings,
)
from ftbus_agents.gateways.mqtt.topics import Topics


def mqtt_bridge(
    mqtt: Annotated[
        str, option("URL", "mqtt://HOST[:PORT], or mqtts:// for TLS.")
    ] = "mqtt://localhost:1883",
    filter: Annotated[
        str,
        typer.Option(
            "--filter", metavar="FILTER", help="Which events and conditions to send. Default: all."
        ),
    ] = "",
    name: Annotated[
        str,
        typer.Option(
            "--name", metavar="NAME", help="The bridge's name. Each bridge needs its own."
        ),
    ] = "ftbus",
    prefix: Annotated[
        str | None, option("TOPIC", "The topic tree's root. Default: the name.")
    ] = None,
    in_space: Annotated[
        list[str] | None,
        option("SPACE", "Accept alarms in this space, such as site.bmc.*; repeatable."),
    ] = None,
    username: Annotated[str | None, option("USER", "The MQTT user.")] = None,
    password_file: Annotated[
        Path | None, option("FILE", f"Holds its password. Or set {PASSWORD_VARIABLE}.")
    ] = None,
    ca_file: Annotated[
        Path | None, option("PEM", "The CA of the server's certificate. Default: the system's CAs.")
    ] = None,
    cert_file: Annotated[Path | None, option("PEM", "The bridge's client certificate.")] = None,
    key_file: Annotated[
        Path | None, option("PEM", "Its key, if that is a file of its own.")
    ] = None,
    metrics: MetricsAddress = None,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Send events and open conditions to an MQTT server, and take alarms from it if asked to.

    Example: ftbus mqtt-bridge --mqtt mqtt://localhost --filter 'severity>=error'
    """
    if find_spec("paho") is None:
        raise ftbus.BusError("the MQTT bridge needs paho-mqtt: pip install 'ftbus[mqtt]'")
    from ftbus_agents.gateways.mqtt.bridge import Bridge

    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise ftbus.InvalidInput(f"--name takes 1 to 64 letters, digits, _, . or -, not {name!r}")
    password = os.environ.get(PASSWORD_VARIABLE) or None
    server = ServerSettings(
        ServerAddress.parse(mqtt), username, password, password_file, ca_file, cert_file, key_file
    )
    topics = Topics(name if prefix is None else prefix)
    settings = BridgeSettings(name, server, topics, filter, AllowedSpaces(in_space or ()))
    # A key has its own role. Asking for one keeps the bridge off the node socket, where it would
    # see only its own user's jobs.
    role = None if credentials else "controller"
    service = Service("mqtt-bridge", metrics)

    async def main() -> None:
        async with ftbus.connect(
            url, credentials=credentials, name="mqtt-bridge", role=role, timeout=0
        ) as bus:
            bridge = Bridge(settings, bus)
            service.why_not_ready = lambda: bridge.state().why_not_ready()
            if service.registry:  # only then is prometheus-client loaded
                from ftbus.gauges import CallbackCollector
                from ftbus_agents.gateways.mqtt.metrics import read_bridge

                service.registry.register(CallbackCollector(lambda: read_bridge(bridge.state())))
            notify_started()
            await bridge.run()

    run_daemon(service.run(main))

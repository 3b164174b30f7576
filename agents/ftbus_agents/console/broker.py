"""Connecting only to look, and what the broker says of itself."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import ftbus
from ftbus.client.bus import connection_of
from ftbus.wire.addresses import client_urls, socket_path
from ftbus_agents.console.summary import Broker


class AgentsKey(ftbus.NotPermitted):
    """The broker accepts the key, but a session under it would put its node's agent off the bus."""


@contextlib.asynccontextmanager
async def visit(url: str | None, credentials: Path | None, name: str) -> AsyncIterator[ftbus.Bus]:
    if credentials and not all(map(socket_path, client_urls(url))):
        await _refuse_agents_key(url, credentials, name)
    async with ftbus.connect(url, credentials=credentials, name=name) as bus:
        yield bus


async def _refuse_agents_key(url: str | None, credentials: Path, name: str) -> None:
    """A key's file does not say its role. A broker does, when it is asked for another."""
    try:
        async with ftbus.connect(url, credentials=credentials, name=name, role="reader"):
            pass
    except ftbus.NotPermitted as refusal:
        if "has the role agent" in str(refusal):
            raise AgentsKey(
                f"{credentials} is an agent's key, and using it would put that agent off the bus; "
                "give another key, or the node socket as --url"
            ) from None


async def ask_broker(bus: ftbus.Bus) -> Broker:
    connection = connection_of(bus)
    reply = await connection.request({"t": "status"})
    asker = {name: connection.welcome[name] for name in ("user", "role")}
    return Broker.model_validate({**reply, **asker, "url": bus.url})

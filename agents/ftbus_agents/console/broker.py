"""What the broker says of itself."""

import msgspec

import ftbus
from ftbus.client.bus import broker_status
from ftbus_agents.console.summary import Broker


async def ask_broker(bus: ftbus.Bus) -> Broker:
    status, welcome = await broker_status(bus)
    return Broker(url=bus.url, user=welcome.user, role=welcome.role, **msgspec.to_builtins(status))

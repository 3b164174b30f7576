"""Asks the broker for its status, in the form that the console's commands show."""

import msgspec

import ftbus
from ftbus.client.bus import broker_status
from ftbus_agents.console.summary import BrokerStatus


async def ask_broker(bus: ftbus.Bus) -> BrokerStatus:
    status, welcome = await broker_status(bus)
    asker = {"url": bus.url, "user": welcome.user, "role": welcome.role}
    return msgspec.convert(msgspec.structs.asdict(status) | asker, BrokerStatus)

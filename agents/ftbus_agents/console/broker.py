"""What the broker says of itself."""

import ftbus
from ftbus.client.bus import connection_of
from ftbus_agents.console.summary import Broker


async def ask_broker(bus: ftbus.Bus) -> Broker:
    connection = connection_of(bus)
    reply = await connection.request({"t": "status"})
    asker = {name: connection.welcome[name] for name in ("user", "role")}
    return Broker.model_validate({**reply, **asker, "url": bus.url})

"""Puts an agent together, and runs it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from ftbus.cli.systemd import notify_started
from ftbus.client.connection import Connection
from ftbus.client.spool import Spool
from ftbus.client.watch import Watch
from ftbus.events.event import Role
from ftbus.events.filters import quote
from ftbus.locks import data_folder
from ftbus_agents.node.allocations import Allocations
from ftbus_agents.node.bindings import Bindings
from ftbus_agents.node.chips import Chips
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.directions import Directions
from ftbus_agents.node.launcher import Launcher
from ftbus_agents.node.node import Node, Part
from ftbus_agents.node.ranklogs import RankLogs
from ftbus_agents.node.ranks import Ranks
from ftbus_agents.node.ranktables import RankTables
from ftbus_agents.node.relay import Relay
from ftbus_agents.node.remedies.reset import Resets
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.node.socket import NodeSocket

log = logging.getLogger(__name__)

PARTS: list[Callable[[Node], Part]] = [
    Allocations,
    Directions,
    Launcher,
    RankLogs,
    RankTables,
    Ranks,
    Resets,
]


@contextlib.asynccontextmanager
async def open_node(settings: AgentSettings) -> AsyncIterator[Node]:
    name = settings.node
    connection = Connection(settings.url, settings.credentials, "agent", Role.AGENT, name)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(data_folder(settings.data))
        spool = Spool(settings.data / "spool.db", connection, name)
        stack.callback(spool.close)
        on_bus = Watch(connection, f"node={quote(name)}")
        conditions = OwnConditions(name, spool, on_bus)
        stack.callback(conditions.close)
        bindings = Bindings()
        chips = Chips(settings, spool, bindings, conditions)
        stack.push_async_callback(chips.close)
        socket = NodeSocket(settings.socket, name, settings.observe, connection.now)
        stack.callback(socket.close)
        relay = Relay(socket, connection, spool, name)
        yield Node(settings, connection, spool, socket, relay, bindings, conditions, chips, on_bus)


async def run_node(node: Node) -> None:
    """Runs until cancelled, or until the broker refuses this agent."""
    parts = [make(node) for make in PARTS]
    await node.chips.open()
    notify_started()  # only now, so that a missing library fails `systemctl start`
    count = len(node.chips.health.chips)
    log.info("%s has %d chips, and its socket is %s", node.name, count, node.settings.socket)
    async with node.connection.running(), asyncio.TaskGroup() as tasks:
        following = tasks.create_task(_follow_bus(node))
        for each in (*parts, node.chips, node.socket):
            tasks.create_task(each.run())
        try:
            await asyncio.wait([following])
        except asyncio.CancelledError:
            for finish in node.before_stop:
                await finish()
            raise


async def _follow_bus(node: Node) -> None:
    async with node.on_bus:
        while True:
            changes = [each for each in await node.on_bus.changes() if each.key.node == node.name]
            for changed in node.on_bus_change:
                changed(changes)
            node.conditions.reconcile_soon()

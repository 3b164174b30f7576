"""Builds an agent from its parts, and runs it.

All the wiring is in this file. `NodeAgent.__init__` shows what each part depends on, and a part
may call those that it was given. News that goes the other way, to parts that are built later,
goes through the methods at the end of the class, each of which lists who is told.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

import msgspec
import pydantic

from ftbus.cli.systemd import notify_started
from ftbus.client.connection import Connection
from ftbus.client.spool import FORMAT as SPOOL_FORMAT
from ftbus.client.spool import Spool
from ftbus.database import damaged
from ftbus.errors import Rejected
from ftbus.events.catalog.npu import Chip, Inventory
from ftbus.events.event import Draft, Event, Role
from ftbus.locks import data_folder
from ftbus_agents.host.remedies import RemedySettings
from ftbus_agents.node import reloads
from ftbus_agents.node.bindings import Bindings
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.drains import DrainWitness
from ftbus_agents.node.holders import ChipHolders
from ftbus_agents.node.machine import SimulatedMachine
from ftbus_agents.node.ranks.launcher import RankLauncher
from ftbus_agents.node.ranks.logs import serve_logs
from ftbus_agents.node.ranks.sessions import RankSessions
from ftbus_agents.node.ranks.tables import RankTables
from ftbus_agents.node.relay import Relay
from ftbus_agents.node.remedies.abilities import NodeAbilities
from ftbus_agents.node.remedies.executor import OrderExecutor, RemedyHandler
from ftbus_agents.node.remedies.repair import RepairHandler
from ftbus_agents.node.remedies.reset import ResetHandler
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.node.socket import NodeSocket
from ftbus_agents.node.sources.chip_control import ChipControl
from ftbus_agents.node.sources.chips import ChipSource
from ftbus_agents.node.sources.host import HostHealth
from ftbus_agents.node.sources.reporter import FaultReporter, FaultSource
from ftbus_agents.npu.driver.config import SimulatedChips

log = logging.getLogger(__name__)

_SPOOL_FILE = "spool.db"


class NodeAgent:
    """One node's agent. It owns the parts, which know it only by the callbacks that it gives."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, settings: AgentSettings) -> AsyncIterator[Self]:
        """Build an agent that is ready to `run`, and close its files and its socket afterwards."""
        async with contextlib.AsyncExitStack() as cleanup:
            try:
                agent = cls(settings, cleanup)
            except (pydantic.ValidationError, msgspec.ValidationError):  # from reading the notes
                path, how = settings.data / _SPOOL_FILE, "a note has the wrong form"
                raise damaged(path, SPOOL_FORMAT, how) from None
            yield agent

    def __init__(self, settings: AgentSettings, cleanup: contextlib.AsyncExitStack) -> None:
        self.settings = settings
        node, list_chips = settings.node, self._list_chips

        # The bus: reading, writing, and the conditions that the agent holds open.
        connection = Connection(settings.url, settings.credentials, "agent", Role.AGENT, node)
        self.connection = connection
        self.bus = bus = BusView(connection, node)
        cleanup.enter_context(data_folder(settings.data))
        path = settings.data / _SPOOL_FILE
        self.spool = spool = Spool(path, connection, node, self._spool_settled, self._spool_refused)
        cleanup.callback(spool.close)
        self.conditions = conditions = OwnConditions(spool, bus, self._restate, self._close_stray)
        cleanup.callback(conditions.close)
        reloads.forget_refusals(conditions)

        # Sources, and whom their findings hit.
        self.bindings = bindings = Bindings(list_chips, on_change=self._bindings_changed)
        self.reporter = reporter = FaultReporter(bindings, conditions, on_hit=self._job_hit)
        self.holders = holders = ChipHolders(node, spool, on_change=self._holders_changed)
        self.abilities = NodeAbilities(settings, bus, self._remedy_commands, self._remedies_changed)
        cleanup.callback(self.abilities.close)
        self.chips = ChipSource(
            settings, spool, conditions, reporter, holders, self._inventory_changed,
            self._inventory_fields,
        )  # fmt: skip
        cleanup.push_async_callback(self.chips.close)
        self.chip_control = ChipControl(self.chips, bus, spool)
        self.host = HostHealth(settings, bus, spool, conditions, reporter, self.chips)
        self.drains = DrainWitness(bus, conditions, holders, self.chips.health)
        self.sources = self.make_sources()
        reporter.forget_unadopted()

        # Remedies.
        self.reset = ResetHandler(self.chips, bindings, bus)
        self.repair = RepairHandler(
            self.abilities, self.chips, bindings, bus, spool, lambda: self.host.has_looked
        )
        self.orders = OrderExecutor(self.make_remedies(), bus, spool)

        # Ranks, and other local programs.
        self.ranks = RankSessions(
            settings, bus, spool, conditions, bindings, holders, reporter, list_chips
        )
        self.relay = Relay(connection, spool, self.ranks.amend_post)
        self.relay.shared.on_event.append(self.ranks.signaller.signal_for_stored)
        self.socket = NodeSocket(settings, connection.now, self.ranks, self.relay)
        cleanup.callback(self.socket.close)
        self.socket.listen()
        self.launcher = RankLauncher(
            settings, bus, spool, conditions, list_chips, self.socket.url, self.chips.set_synced_log
        )
        self.ranks.on_takeover.append(self.launcher.note_takeover)
        self.tables = RankTables(settings, bindings, list_chips)
        self.machine = None
        if isinstance(settings.chips, SimulatedChips):
            self.machine = SimulatedMachine(settings.chips, bus, bindings)
        self.ranks.adopt_saved()  # last, because it changes the bindings, of which others are told

    def make_sources(self) -> list[FaultSource]:
        """Return the sources of faults. A new source is registered by adding it to this list."""
        return [self.chips, self.host]

    def make_remedies(self) -> list[RemedyHandler[Any]]:
        """Return the remedies. A new remedy is registered by adding it to this list."""
        return [self.reset, self.repair]

    async def run(self) -> None:
        """Run until cancelled, or until the broker refuses this agent.

        The agent of a simulated node also ends, with MachineDown, when that node reboots.
        """
        await self.chips.open(resetting=self.reset.interrupted_devices())
        notify_started()  # only now, so that a missing library fails `systemctl start`
        settings, count = self.settings, len(self._list_chips())
        log.info("%s has %d chips, and its socket is %s", settings.node, count, settings.socket)
        async with self.connection.running(), asyncio.TaskGroup() as tasks:
            following = tasks.create_task(self._follow_bus())
            tasks.create_task(serve_logs(settings, self.bus, self.spool))
            if self.machine:
                tasks.create_task(self.machine.run())
            parts = self.chip_control.run, self.launcher.run, self.tables.run, self.ranks.run
            for run in (*parts, self.orders.run, *(s.run for s in self.sources), self.socket.run):
                tasks.create_task(run())
            try:
                await asyncio.wait([following])
            except asyncio.CancelledError:
                await self.orders.finish()  # all the parts still run meanwhile
                raise

    def reload(self) -> None:
        """Read the policy and the health file again. A refused one leaves the old in force."""
        self.chips.reload_policy()
        self.host.reload()

    # Who is told of what. The parts get these methods as their `on_...` arguments.

    async def _follow_bus(self) -> None:
        """Tell the parts when the node's conditions have changed, or can be trusted again."""
        async with self.bus.watch as watch:
            while True:
                changes = [each for each in await watch.changes() if each.key.node == self.bus.node]
                self.bindings.follow_allocations(self.bus)
                self.chip_control.bus_changed(changes)
                self.host.bus_changed(changes)
                self.launcher.bus_changed(changes)
                self.abilities.bus_changed()
                self.orders.bus_changed()
                self.drains.update()
                self.conditions.reconcile_soon()

    def _job_hit(self, fault: Event) -> None:
        """A source's finding hits a job."""
        self.ranks.tell_of_fault(fault)

    def _bindings_changed(self) -> None:
        """A job has come to a chip, or has left one."""
        self.reporter.bindings_changed()
        self.host.bindings_changed()

    def _holders_changed(self) -> None:
        """A process has opened a chip, or has let go of one."""
        self.ranks.update_chips()
        self.drains.update()

    def _inventory_changed(self) -> None:
        """The list of chips has changed, or which of them can be read."""
        self.conditions.reconcile_soon()
        self.tables.bind_all()
        self.ranks.update_chips()

    def _remedies_changed(self) -> None:
        """What the inventory is to say about repairs has changed."""
        self.chips.republish_inventory()

    def _spool_settled(self) -> None:
        """The broker has stored or refused some of the spool's events."""
        self.conditions.reconcile_soon()
        self.relay.pump_soon()

    def _spool_refused(self, event: Event, error: Rejected) -> None:
        self.conditions.event_refused(event)
        self.ranks.event_refused(event, error)

    # Who is asked for what.

    def _list_chips(self) -> Sequence[Chip]:
        return self.chips.health.chips

    def _inventory_fields(self, last: Inventory | None, chips: Sequence[Chip]) -> dict[str, Any]:
        return self.abilities.inventory_fields(last, chips) | {"at_most": self.host.at_most}

    def _remedy_commands(self) -> RemedySettings:
        return self.host.remedies

    def _restate(self, lost: Event) -> bool:
        return self.reporter.restate(lost)

    def _close_stray(self, event: Event) -> Draft | None:
        """Ask each part that opens conditions whether a stray is its own, and should be closed."""
        general = self.reporter.close_stray, self.ranks.close_stray, self.launcher.close_stray
        of_sources = (source.close_stray for source in self.sources)
        closers = (*general, reloads.close_stray, self.drains.close_stray, *of_sources)
        return next(filter(None, (close(event) for close in closers)), None)

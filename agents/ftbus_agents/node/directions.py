"""Follows what people and their tools tell this node: maintenance, releases, alarms and drills."""

import asyncio
import logging
import time

from ftbus.client.watch import Change
from ftbus.errors import BusError
from ftbus.events.catalog.bus import NODE_FORGOTTEN
from ftbus.events.catalog.npu import NPU_INJECT, SWITCH_FAULT
from ftbus.events.catalog.resets import DEVICE_ISOLATED, NODE_PARDONED
from ftbus.events.catalog.scheduling import NODE_HELD, OPERATOR_HOLD
from ftbus.events.event import Event, Role
from ftbus.events.filters import quote
from ftbus_agents.node.node import Node
from ftbus_agents.npu.policy.codes import parse_code

log = logging.getLogger(__name__)

_FRESH_INJECTION_S = 30.0
_PARDON_NOTE = "pardon"


class Directions:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._chips = node.chips
        self._holds_changed = asyncio.Event()
        node.on_bus_change.append(self._on_bus_change)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_maintenance())
            wanted = f"node={quote(self._node.name)},name={NPU_INJECT.name}"
            await self._node.follow(wanted, self._inject, within_s=_FRESH_INJECTION_S)

    def _on_bus_change(self, changes: list[Change]) -> None:
        health, now = self._chips.health, time.time()
        if self._take_pardon() or any(map(_is_pardon, changes)):
            self._chips.apply(health.forget(now))
        codes = [alarm.code for _, alarm in self._node.open(SWITCH_FAULT)]
        self._chips.apply(health.set_switch_alarms(codes, now))
        self._holds_changed.set()

    def _take_pardon(self) -> bool:
        """NODE_PARDONED stays open for a while, and counts once however often the agent starts."""
        for pardon, _ in self._node.open(NODE_PARDONED):
            if pardon.id != self._node.spool.recall(_PARDON_NOTE):
                self._node.spool.remember(_PARDON_NOTE, pardon.id)
                return True
        return False

    async def _follow_maintenance(self) -> None:
        health, monitor = self._chips.health, self._chips.monitor
        while True:
            await self._holds_changed.wait()
            self._holds_changed.clear()
            wanted = any(hold.maintenance for _, hold in self._node.open(NODE_HELD))
            if wanted and not health.in_maintenance:
                # The inventory says "maintenance" only once the upgrade can go ahead.
                while not await self._release_driver():
                    await asyncio.sleep(self._node.settings.poll_s)
                self._chips.apply(health.set_maintenance(True, time.time()))
                log.info("in maintenance: the driver is released")
            elif health.in_maintenance and not wanted:
                self._chips.apply(health.set_maintenance(False, time.time()))
                await monitor.resume()
                log.info("maintenance is over")

    async def _release_driver(self) -> bool:
        try:
            await self._chips.monitor.release()
        except BusError as error:
            log.error("%s", error)
            return not any(hold.maintenance for _, hold in self._node.open(NODE_HELD))
        return True

    def _inject(self, event: Event) -> None:
        injection = NPU_INJECT.read(event)
        if injection is None or event.node != self._node.name:
            return
        try:
            code = parse_code(injection.code) or 0
            self._chips.monitor.inject(injection.device, code, clear=injection.action == "clear")
        except BusError as error:
            log.warning("not injecting %s: %s", injection.code, error)


def _is_pardon(change: Change) -> bool:
    """An operator released or forgot the node, so its repeat counters start again."""
    # An end that was not seen may be a restore's doing. A real release leaves NODE_PARDONED.
    if not change.ended or change.previous is None or change.previous == change.event:
        return False
    return change.event.role == Role.OPERATOR and (
        change.event.name == NODE_FORGOTTEN.name
        or DEVICE_ISOLATED.matches(change.previous)
        or change.key.condition == OPERATOR_HOLD
    )

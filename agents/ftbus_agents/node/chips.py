"""Runs the driver's observations through the health core, and publishes what changes."""

import asyncio
import logging
import os
import time
from collections.abc import Callable

from ftbus.client.spool import Spool
from ftbus.errors import InvalidInput
from ftbus.events.catalog import Note
from ftbus.events.catalog.npu import (
    NPU_INVENTORY,
    NPU_PROBE_FAILED,
    NPU_PROBE_RESTORED,
    Fault,
    Inventory,
)
from ftbus.events.event import Draft, Event
from ftbus_agents.node.bindings import Bindings
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.faults import FaultReporter
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.monitor import ChipMonitor
from ftbus_agents.npu.health import HealthChanges, NodeHealth
from ftbus_agents.npu.observations import Observation
from ftbus_agents.npu.policy import load_policy

log = logging.getLogger(__name__)

_HEALTH_NOTE = "health"
# A quick restart should not show as a node that left service and came back.
_FIRST_READING_S = 2.0


class Chips:
    def __init__(
        self, settings: AgentSettings, spool: Spool, bindings: Bindings, conditions: OwnConditions
    ) -> None:
        self.on_inventory: list[Callable[[], None]] = []
        # Chips that an earlier run left in the middle of a reset. Set this before `open`.
        self.left_resetting: set[int] = set()
        self.simulated = isinstance(settings.chips, SimulatedChips)
        self.health = NodeHealth(load_policy(settings.policy), spool.recall(_HEALTH_NOTE))
        self.faults = FaultReporter(self.health, bindings, conditions)
        self.monitor = ChipMonitor(
            settings.chips,
            self._observe,
            poll_s=settings.poll_s,
            call_timeout_s=settings.probe_timeout_s,
        )
        self._settings = settings
        self._spool = spool
        self._bindings = bindings
        self._conditions = conditions
        self._loop = asyncio.get_running_loop()
        self._early: list[Observation] | None = []  # held back, since a failed start says nothing
        self._holders: set[tuple[int, int]] = set()
        self._starting = True
        self._save_due = False
        self._tick: tuple[float, asyncio.TimerHandle] | None = None
        conditions.close_strays(NPU_PROBE_FAILED, self._close_stray_probe)
        bindings.on_change.append(self._note_holders)

    async def open(self) -> None:
        self.apply(self.health.begin_reset(self.left_resetting, time.time()))
        if self.health.in_maintenance:
            await self.monitor.release()
        else:
            await self.monitor.open(self.left_resetting)
        early, self._early = self._early or [], None
        for observation in early:
            self._observe(observation)

    async def run(self) -> None:
        waiting = self._loop.call_later(_FIRST_READING_S, self._end_start)
        try:
            await self.monitor.run()
        finally:
            waiting.cancel()

    async def close(self) -> None:
        await self.monitor.close()
        if self._tick:
            self._tick[1].cancel()
        self._save()

    def _observe(self, observation: Observation) -> None:
        if self._early is None:
            self.apply(self.health.observe(observation, time.time()))
        else:
            self._early.append(observation)

    def apply(self, changes: HealthChanges) -> None:
        """Publish what a call of `health` returned."""
        self._schedule_tick()
        if not changes:
            return
        if not self._save_due:
            # Queued ahead of the spool's own write, so that both are one transaction.
            self._save_due = True
            self._loop.call_soon(self._save)
        for change in changes.faults:
            self.faults.report(change)
            state = change.level if isinstance(change, Fault) else change.reason
            log.info("device %d, code %s: %s", change.device, change.code, state)
        for failure in changes.probes_failed:
            log.warning("cannot read %s: %s", _probe_condition(failure.device), failure.reason)
            draft = NPU_PROBE_FAILED.draft(failure, condition=_probe_condition(failure.device))
            self._conditions.publish(draft)
        restored = {_probe_condition(device) for device in changes.probes_restored}
        for event in self._conditions.of(NPU_PROBE_FAILED):
            if event.condition in restored or (
                self.health.all_read and self._close_stray_probe(event)
            ):
                self._conditions.publish(NPU_PROBE_RESTORED.closing(event, Note()))
        if changes.inventory or changes.probes_failed or changes.probes_restored:
            self._publish_inventory()
            self._conditions.reconcile_soon()
            for changed in self.on_inventory:
                changed()

    def _save(self) -> None:
        if self._save_due:
            self._save_due = False
            self._spool.remember(_HEALTH_NOTE, self.health.save())

    def _schedule_tick(self) -> None:
        due = self.health.next_tick
        if self._tick and self._tick[0] != due:
            self._tick[1].cancel()
            self._tick = None
        if due is not None and self._tick is None:
            self._tick = due, self._loop.call_later(max(0.01, due - time.time()), self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        self.apply(self.health.tick(time.time()))

    def _close_stray_probe(self, event: Event) -> Draft | None:
        failing = set(map(_probe_condition, self.health.probe_failures))
        if self.health.all_read and event.condition not in failing:
            return NPU_PROBE_RESTORED.closing(event, Note())
        return None

    def _end_start(self) -> None:
        self._starting = False
        self._publish_inventory()

    def _publish_inventory(self) -> None:
        health = self.health
        # A chip that cannot be read has its own condition, and must not hold back the others.
        answered = health.all_read or any(device is not None for device in health.probe_failures)
        if self._starting and not answered:
            return
        self._starting = False
        inventory = Inventory(
            chips=health.chips,
            state="maintenance" if health.in_maintenance else "ready" if answered else "verifying",
            simulated=self.simulated,
            labels=dict(self._settings.labels),
            cores=os.cpu_count() or 0,
            memory_mb=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20,
            runs_jobs_as=self._settings.run_as,
        )
        draft = NPU_INVENTORY.draft(inventory, condition="inventory")
        if [draft.payload] != [event.payload for event in self._conditions.of(NPU_INVENTORY)]:
            self._conditions.publish(draft)

    def _note_holders(self) -> None:
        """Real chips know who uses them. Simulated ones must be told."""
        if self.simulated:
            holders = {(seat.pid, seat.device) for seat in self._bindings if seat.pid}
            for pid, device in holders - self._holders:
                self.monitor.note_holder(pid, [device])
            self._holders = holders

    def reload_policy(self) -> None:
        try:
            policy = load_policy(self._settings.policy)
        except InvalidInput as error:
            log.error("keeping the old policy: %s", error)
        else:
            self.apply(self.health.set_policy(policy, time.time()))
            log.info("reloaded the policy")


def _probe_condition(device: int | None) -> str:
    return f"probe/{'driver' if device is None else device}"

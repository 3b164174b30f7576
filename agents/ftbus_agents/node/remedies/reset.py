"""The hot reset: checks the order on the node, resets the group of chips, and reads them again."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ftbus.codes import format_code
from ftbus.events.catalog import Kind, resets
from ftbus.events.event import Draft
from ftbus_agents.node.bindings import Bindings, ids_of
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.remedies import reset_checks as checks
from ftbus_agents.node.remedies.executor import BeginOrder, recall_record
from ftbus_agents.node.remedies.reset_checks import TakenReset
from ftbus_agents.node.sources.chips import ChipSource
from ftbus_agents.npu.driver.reset import ResetFailed, ResetOutcome, ResetRefused

log = logging.getLogger(__name__)

# Above the longest reset that a policy allows: an A3's two boots of 180 s, and a driver call.
LONGEST_STOP_S = 380.0

_MOST_HOLDERS = 32
_LONGEST_REASON = 2000


@dataclass(eq=False)
class ResetHandler:
    """The `RemedyHandler` for RESET_ORDERED."""

    chips: ChipSource
    bindings: Bindings
    bus: BusView

    name = "reset"
    note = "resets"
    kinds = checks.RESET_KINDS

    async def carry_out(self, taken: TakenReset, begin: BeginOrder) -> Draft:
        chips, devices, acted = self.chips, taken.order.devices, False
        if reason := checks.refusal(taken, self._facts()):
            return self._result(taken, ResetRefused(reason), None)

        def last_check() -> str | None:
            """The monitor calls this after a fresh poll, right before it calls the driver."""
            nonlocal acted
            if reason := checks.refusal(taken, self._facts()) or begin():
                return reason
            log.warning("resetting devices %s", ", ".join(map(str, devices)))
            chips.apply(chips.health.begin_reset(devices, time.time()))
            acted = True
            return None

        began = time.time()
        time_left_s = taken.order.deadline - self.bus.connection.now()
        deadline = began + min(time_left_s, self._boot_wait_s(devices))
        device = taken.order.faults[0].device if taken.order.faults else devices[0]
        outcome = await chips.monitor.reset(device, deadline, last_check)
        if acted:
            chips.apply(chips.health.end_reset(devices, time.time()))
        return self._result(taken, outcome, round(time.time() - began, 3))

    def interrupted_devices(self) -> Collection[int]:
        """Return the chips that the last run left in mid-reset, and that may still be down."""
        started = recall_record(self, self.chips.spool).calling
        return started.order.devices if started else ()

    async def resume(self, taken: TakenReset) -> Draft:
        devices = taken.order.devices
        deadline = time.time() + self._boot_wait_s(devices)
        outcome = await self.chips.monitor.verify(devices, deadline)
        self.chips.apply(self.chips.health.end_reset(devices, time.time()))
        return self._result(taken, outcome, None)

    def _result(self, taken: TakenReset, outcome: ResetOutcome, took_s: float | None) -> Draft:
        """Turn the driver's outcome into the answer, which is DONE only if the faults are gone."""

        def draft(kind: Kind[resets.ResetResult], reason: str, **details: Any) -> Draft:
            log.info("%s%s", kind.name, f": {reason}" if reason else "")
            reason = reason[:_LONGEST_REASON]
            return checks.result(taken, kind, self.bus.node, reason=reason, **details)

        if isinstance(outcome, ResetRefused):
            holders = [
                resets.Holder(device=each.device, pid=each.pid, command=each.command)
                for each in outcome.holders[:_MOST_HOLDERS]
            ]
            return draft(resets.RESET_REFUSED, outcome.reason, holders=holders)
        if isinstance(outcome, ResetFailed):
            return draft(resets.RESET_FAILED, outcome.reason, took_s=took_s)
        active = {at: [*map(format_code, codes)] for at, codes in outcome.remaining.items()}
        if left := checks.unmended(taken.order, active):
            return draft(resets.RESET_FAILED, left, took_s=took_s)
        how = "reset out of band" if outcome.out_of_band else ""
        return draft(resets.RESET_DONE, how, took_s=took_s)

    def _boot_wait_s(self, devices: Collection[int]) -> float:
        """Return how long these chips may take to boot. An A3 gets a second try, out of band."""
        health = self.chips.health
        is_a3 = any(chip.family == "910A3" for chip in health.chips if chip.device in devices)
        return health.policy.boot_s * (2 if is_a3 else 1) + self.chips.settings.probe_timeout_s

    def _facts(self) -> checks.ResetFacts:
        health = self.chips.health
        return checks.ResetFacts(
            now=self.bus.connection.now(),
            bus=self.bus.state(),
            chips=health.chips,
            faults=list(health.faults.values()),
            unreadable=list(health.probe_failures),
            maybe_booting=self.chips.maybe_booting(),
            # Only bindings with a process count: a rank table's file outlives its job.
            jobs=[
                (chip.device, binding.job)
                for chip in health.chips
                for binding in self.bindings
                if binding.pid and binding.device in ids_of(chip)
            ],
            in_maintenance=health.in_maintenance,
        )

"""The source for the chips' error codes.

`ChipMonitor` reads the driver, and `NodeHealth` grades what it observes; both are in `npu/`. This
module joins the two, and publishes what changes: faults through the reporter, and the inventory
and failed probes as conditions of its own.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Literal

from ftbus.client.spool import Spool
from ftbus.codes import CARD_DROP, format_code, is_card_drop
from ftbus.events.catalog import Note, npu
from ftbus.events.event import Draft, Event, Role
from ftbus.wire.events import moment
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.holders import ChipHolders
from ftbus_agents.node.reloads import reloading
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.node.sources.reporter import FaultReporter, Finding
from ftbus_agents.npu.driver.config import DriverConfig, RealChips
from ftbus_agents.npu.driver.environment import HOW_TO_BE_PRIVILEGED, ProcessEnvironment
from ftbus_agents.npu.driver.monitor import ChipMonitor
from ftbus_agents.npu.health import HealthChanges, NodeHealth
from ftbus_agents.npu.observations import Assertion, ChipAlarm, Observation, Reading
from ftbus_agents.npu.policy import Policy, check_policy, load_policy
from ftbus_agents.npu.policy.compare import policy_hash

log = logging.getLogger(__name__)

_VERSION = version("ftbus")  # now, since an upgrade replaces the files under a running agent
_HEALTH_NOTE = "health"
_PRIVILEGED_NOTE = "privileged"  # an agent has run on this folder without claiming the chips
# The first inventory waits this long for a reading, so that a quick restart does not show as a
# node that left service and came back.
_FIRST_READING_S = 2.0
# The longest that a new alarm waits to learn who is on its chip, where that is in doubt. Ending the
# right job late does less harm than ending the wrong one at once.
_LISTING_S = 2.0
_LINKS_UP_S = 60.0  # after a reset or maintenance, a chip's links may take this long to come up


@dataclass(eq=False)
class ChipSource:
    """Owns the driver (`monitor`) and the chips' graded state (`health`), which it keeps in a note.

    Whoever calls a method of `health` that returns changes must pass them to `apply`.
    """

    settings: AgentSettings
    spool: Spool
    conditions: OwnConditions
    reporter: FaultReporter
    holders: ChipHolders
    on_inventory: Callable[[], None]  # the list of chips has changed, or which of them can be read
    # Returns more fields of the next inventory, given the last one and the chips as they are now.
    describe_remedies: Callable[[npu.Inventory | None, Sequence[npu.Chip]], dict[str, Any]]

    def __post_init__(self) -> None:
        settings = self.settings
        self.health = NodeHealth(self._read_policy(), self.spool.recall(_HEALTH_NOTE))
        self.monitor = ChipMonitor(
            self._driver_config(),
            self._observe,
            poll_s=settings.poll_s,
            call_timeout_s=settings.probe_timeout_s,
            on_holders=self.holders.add_listed,
        )
        self._loop = asyncio.get_running_loop()
        # Observations wait here until the driver has opened, so a failed start publishes nothing.
        self._early: list[Observation] | None = []
        self._alarms: list[ChipAlarm] = []  # those that wait for `_listing`
        self._listing: asyncio.Task[None] | None = None
        # The launcher's part of the inventory, which outlasts a restart.
        last = self._last_inventory()
        self._synced_log = last.synced_log if last and settings.run_as else None
        self._starting = True  # no inventory has been published yet
        # An agent with an empty data folder learns from the bus which chips its node should have.
        # Its own inventory would replace that knowledge, so it waits until then.
        self.awaits_known_chips = not self.conditions.of(npu.NPU_INVENTORY)
        self._save_due = False
        self._tick_due: float | None = None  # the Unix time for which the timer is set
        self._tick_timer: asyncio.TimerHandle | None = None
        self._serviced_until: dict[int, float] = {}  # on the monotonic clock
        self.expect_boot()
        for fault in self.health.faults.values():
            self.reporter.adopt(finding_of(fault))

    def _driver_config(self) -> DriverConfig:
        """Let an agent that was upgraded in place stay an unprivileged container, and warn of it.

        The first release's systemd unit made it one. Such a site's jobs run with the chips claimed
        already, whereas an agent that stopped would take every upgraded node out of service.
        """
        config = self.settings.chips
        if not isinstance(config, RealChips):
            return config
        if not (why := ProcessEnvironment.read().why_unprivileged()):
            self.spool.remember(_PRIVILEGED_NOTE, True)
        elif self.health.chips and not self.spool.recall(_PRIVILEGED_NOTE):
            harm = "As before the upgrade, containers of jobs get -8020, and no chip can be reset"
            log.error("%s. %s. %s", why, harm, HOW_TO_BE_PRIVILEGED)
            return replace(config, may_claim=True)
        return config

    async def open(self, resetting: Collection[int]) -> None:
        """Load the driver. `resetting` are chips that the last run left in mid-reset."""
        self.apply(self.health.begin_reset(resetting, time.time()))
        if self.health.in_maintenance:
            await self.monitor.release()
        else:
            await self.monitor.open(resetting)
        early, self._early = self._early or [], None
        for observation in early:
            self._observe(observation)

    async def run(self) -> None:
        waiting = self._loop.call_later(_FIRST_READING_S, self._publish_inventory, True)
        try:
            await self.monitor.run()
        finally:
            waiting.cancel()

    async def close(self) -> None:
        if self._listing:
            self._listing.cancel()
        self._grade_alarms()
        await self.monitor.close()
        self._schedule_tick(None)
        self._save()

    def _observe(self, observation: Observation) -> None:
        if self._early is not None:
            self._early.append(observation)
        elif isinstance(observation, ChipAlarm):
            self._take_alarm(observation)
        else:
            self._grade_alarms()  # the order is kept, and a poll has just listed the holders
            if isinstance(observation, Reading) and CARD_DROP not in observation.codes:
                self.holders.confirm(observation.device)
            self.apply(self.health.observe(observation, time.time()))

    def _take_alarm(self, alarm: ChipAlarm) -> None:
        """Grade an alarm at once if its chip's ranks are known, and else after a fresh listing.

        The last poll's holders may be seconds old, so a hint could end the wrong job. But a driver
        often hangs just as a chip fails, so known ranks do not wait. The listing then only adds
        the processes that have come since that poll.
        """
        is_news = self._is_news(alarm)
        in_doubt = is_news and not self.reporter.bindings.has_known_ranks(alarm.device)
        if in_doubt or any(each.device == alarm.device for each in self._alarms):
            self._alarms.append(alarm)  # a chip's alarms keep their order
        else:
            self.apply(self.health.observe(alarm, time.time()))
        if is_news:
            self._listing = self._listing or self._loop.create_task(self._list_holders())

    def _is_news(self, alarm: ChipAlarm) -> bool:
        is_open = (alarm.device, format_code(alarm.code)) in self.health.faults
        return alarm.assertion is not Assertion.RECOVER and not is_open

    async def _list_holders(self) -> None:
        try:
            devices = [chip.device for chip in self.health.chips]
            listing = await self.monitor.holders(devices, _LISTING_S)
            if any(pids is not None for pids in listing.values()):
                self.holders.add_listed(listing)
        finally:
            self._listing = None
            self._grade_alarms()

    def _grade_alarms(self) -> None:
        alarms, self._alarms = self._alarms, []
        dropping = {each.device for each in alarms if each.code == CARD_DROP}
        for alarm in alarms:
            if alarm.device not in dropping | self._dropped():
                self.holders.confirm(alarm.device)
            self.apply(self.health.observe(alarm, time.time()))

    def _dropped(self) -> set[int]:
        return {device for device, code in self.health.faults if is_card_drop(code)}

    def apply(self, changes: HealthChanges) -> None:
        """Publish the changes that a method of `health` has returned."""
        self._schedule_tick(self.health.next_tick)
        self._note_service()
        if not changes:
            return
        if not self._save_due:
            # Queued ahead of the spool's own write, so that both are one transaction.
            self._save_due = True
            self._loop.call_soon(self._save)
        if changes.inventory:
            self._publish_chips_that_cannot_be_reset()
        for change in changes.faults:
            if isinstance(change, npu.Fault):
                self.reporter.report(finding_of(change))
            else:
                self.reporter.clear(_finding_name(change), npu.NPU_RECOVERED, change)
            state = change.level if isinstance(change, npu.Fault) else change.reason
            log.info("device %d, code %s: %s", change.device, change.code, state)
        self._publish_probes(changes)
        self._note_booted()
        if changes.inventory or changes.probes_failed or changes.probes_restored:
            self._publish_inventory()
            self.on_inventory()

    def _note_service(self) -> None:
        health, soon = self.health, time.monotonic() + _LINKS_UP_S
        busy = {chip.device for chip in health.chips} if health.in_maintenance else health.resetting
        ended = {device: min(until, soon) for device, until in self._serviced_until.items()}
        self._serviced_until = ended | dict.fromkeys(busy, math.inf)

    def lately_serviced(self) -> set[int]:
        """Return the chips in a reset or in maintenance, or just out of one. Any thread may ask."""
        now = time.monotonic()
        return {device for device, until in self._serviced_until.items() if now < until}

    def learn_known_chips(self, known: npu.Inventory | None) -> None:
        """Take in the node's inventory as the bus has it, and let the agent's own replace it."""
        self.awaits_known_chips = False
        if known and known.simulated == self.settings.simulated:
            self.apply(self.health.expect(known.chips, time.time()))
        self._publish_inventory()

    def _save(self) -> None:
        if self._save_due:
            self._save_due = False
            self.spool.remember(_HEALTH_NOTE, self.health.save())

    def _schedule_tick(self, due: float | None) -> None:
        """Have `health` apply its time-outs at that Unix time, or with None never."""
        if due != self._tick_due:
            self._tick_due = due
            if self._tick_timer:
                self._tick_timer.cancel()
            if due is not None:
                self._tick_timer = self._loop.call_later(max(0.01, due - time.time()), self._tick)

    def _tick(self) -> None:
        self._tick_due = None
        self.apply(self.health.tick(time.time()))

    def _publish_probes(self, changes: HealthChanges) -> None:
        for failure in changes.probes_failed:
            condition = _probe_condition(failure.device)
            log.warning("cannot read %s: %s", condition, failure.reason)
            self.conditions.publish(npu.NPU_PROBE_FAILED.draft(failure, condition=condition))
        restored = set(map(_probe_condition, changes.probes_restored))
        for event in self.conditions.of(npu.NPU_PROBE_FAILED):
            if event.condition in restored or self._probe_works(event):
                self.conditions.publish(npu.NPU_PROBE_RESTORED.closing(event, Note()))

    def _probe_works(self, failed: Event) -> bool:
        failing = set(map(_probe_condition, self.health.probe_failures))
        return self.health.all_read and failed.condition not in failing

    def close_stray(self, event: Event) -> Draft | None:
        """Close an earlier run's failed probe or fault, once a reading shows that it is over."""
        health = self.health
        if npu.NPU_PROBE_FAILED.matches(event) and self._probe_works(event):
            return npu.NPU_PROBE_RESTORED.closing(event, Note())
        fault = npu.NPU_FAULT.read(event) if event.role == Role.AGENT else None
        if fault is None or (fault.device, fault.code) in health.faults:
            return None
        chip = next((chip for chip in health.chips if chip.device == fault.device), None)
        if not health.all_read or chip is None or fault.device in health.probe_failures:
            return None
        swapped = None not in (fault.die_id, chip.die_id) and fault.die_id != chip.die_id
        recovery = npu.Recovery(
            device=fault.device, code=fault.code, reason="replaced" if swapped else "cleared"
        )
        return npu.NPU_RECOVERED.closing(event, recovery)

    def _publish_inventory(self, overdue: bool = False) -> None:
        """Publish the inventory if it has changed. The first waits for a reading, until overdue."""
        health = self.health
        # A chip that cannot be read has its own condition, and must not hold back the others.
        answered = health.all_read or any(device is not None for device in health.probe_failures)
        if self._starting and not (answered or overdue):
            return
        self._starting = False
        self._publish_inventory_as(
            "maintenance" if health.in_maintenance else "ready" if answered else "verifying"
        )

    def _publish_chips_that_cannot_be_reset(self) -> None:
        """Tell of such a chip ahead of its faults, or jobs would be evacuated for a futile reset.

        The inventory keeps its state here, since "ready" must never arrive ahead of a fault.
        """
        last = self._last_inventory()
        told = {chip.device for chip in last.chips if chip.cannot_reset} if last else set()
        if any(chip.cannot_reset and chip.device not in told for chip in self.health.chips):
            self._publish_inventory_as(last.state if last else "verifying")

    def set_synced_log(self, log_id: str) -> None:
        """Say in the inventory that the node's remembered orders have been given to this log."""
        self._synced_log = log_id
        self.republish_inventory()

    def republish_inventory(self) -> None:
        if not self._starting and (last := self._last_inventory()):
            self._publish_inventory_as(last.state)

    def _last_inventory(self) -> npu.Inventory | None:
        events = self.conditions.of(npu.NPU_INVENTORY)
        return npu.NPU_INVENTORY.read(events[0]) if events else None

    def _publish_inventory_as(self, state: Literal["verifying", "ready", "maintenance"]) -> None:
        if self.awaits_known_chips:
            return
        inventory = npu.Inventory(
            chips=self.health.chips,
            state=state,
            simulated=self.settings.simulated,
            labels=dict(self.settings.labels),
            cores=os.cpu_count() or 0,
            memory_mb=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20,
            runs_jobs_as=self.settings.run_as,
            synced_log=self._synced_log,
            policy=policy_hash(self.health.policy),
            version=_VERSION,
            lists_holders=True,
            runs_standbys=self.settings.run_as is not None or None,
            **self.describe_remedies(self._last_inventory(), self.health.chips),
        )
        draft = npu.NPU_INVENTORY.draft(inventory, condition="inventory")
        if [draft.payload] != [event.payload for event in self.conditions.of(npu.NPU_INVENTORY)]:
            self.conditions.publish(draft)

    def expect_boot(self) -> None:
        """From now on, allow each chip its boot time to answer: the node or its driver is new."""
        self._boot_began = time.monotonic()
        self._booted: set[int] = set()

    def _note_booted(self) -> None:
        health = self.health
        if health.all_read:
            present = {chip.device for chip in health.chips}
            self._booted |= present - self._dropped() - health.probe_failures.keys()

    def maybe_booting(self) -> set[int]:
        """Return the chips that have never answered, for as long as a boot could explain it."""
        in_time = time.monotonic() - self._boot_began < self.health.policy.boot_s
        return {chip.device for chip in self.health.chips} - self._booted if in_time else set()

    def reload_policy(self) -> None:
        with reloading(self.conditions, "policy"):
            self.apply(self.health.set_policy(self._read_policy(), time.time()))
            self._publish_inventory()

    def _read_policy(self) -> Policy:
        if self.settings.policy is None:
            return load_policy(None)
        checked = check_policy(self.settings.policy)
        for loss in checked.losses:
            log.warning("%s", loss)
        return checked.policy


def finding_of(fault: npu.Fault) -> Finding:
    seen = moment(fault.last) if fault.last else None  # the time of the driver's callback
    draft = npu.NPU_FAULT.draft(fault, severity=fault.level.severity, time=seen)
    return Finding(_finding_name(fault), draft, [fault.device], npu.NPU_FAULT_SUPERSEDED)


def _finding_name(change: npu.Fault | npu.Recovery) -> str:
    return f"{change.device}/{change.code}"


def _probe_condition(device: int | None) -> str:
    return f"probe/{'driver' if device is None else device}"

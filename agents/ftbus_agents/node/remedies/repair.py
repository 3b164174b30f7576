"""Reboots the node, consents to its power cycle, or burns it in, and reports what came of it.

An order is checked, recorded on disk, accepted on the bus, and checked once more before anything
is done. The acceptance tells the controller that the silence to come is this reboot's. A reboot is
answered by the agent's next run, which finds the order in its record and has a new boot id.
"""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO

from ftbus.client.spool import Spool
from ftbus.events.catalog import Kind, repairs
from ftbus.events.event import Draft
from ftbus.health import Impact, Problem, read_problem
from ftbus.linux import memfd_create
from ftbus_agents.fleet.repairs import asker, target_of
from ftbus_agents.fleet.silences import as_silenced
from ftbus_agents.node.bindings import Bindings
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.remedies import repair_checks as checks
from ftbus_agents.node.remedies.abilities import NodeAbilities
from ftbus_agents.node.remedies.burn_in import BurnIn, describe_status, tail
from ftbus_agents.node.remedies.executor import BeginOrder
from ftbus_agents.node.remedies.repair_checks import TakenRepair
from ftbus_agents.node.sources.chips import ChipSource
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.simulator import SimulatedHardware

log = logging.getLogger(__name__)

DONE, FAILED, REFUSED = repairs.REPAIR_DONE, repairs.REPAIR_FAILED, repairs.REPAIR_REFUSED

_POLL_S = 0.1
_SETTLE_S, _SIMULATED_SETTLE_S = 60.0, 1.0
_LONGEST_POLL_S = 10.0
_HIGHEST_PLAIN_STATUS = 128  # above it, a shell reports a signal


@dataclass(eq=False)
class RepairHandler:
    """The `RemedyHandler` for REPAIR_ORDERED."""

    abilities: NodeAbilities
    chips: ChipSource
    bindings: Bindings
    bus: BusView
    spool: Spool
    sources_have_looked: Callable[[], bool]  # each host source has read once since the start

    name = "repair"
    note = "repairs"
    kinds = checks.REPAIR_KINDS

    async def carry_out(self, taken: TakenRepair, begin: BeginOrder) -> Draft | None:
        if self._is_under_way(taken):  # the spool was wiped, or the node was cycled in its absence
            return await self.resume(taken)
        # The agent must stop at once when the system shuts down, so nothing here is seen through.
        if reason := checks.refusal(taken, await self._facts()) or begin(see_through=False):
            return self._result(taken, REFUSED, reason)
        self.spool.publish(checks.acceptance(taken, self.bus.node))
        if taken.order.remedy == "power-cycle":
            return await self._await_boot(taken)
        if not await self._until(lambda: self._is_under_way(taken), taken.order.start_by):
            return self._result(taken, REFUSED, "the bus did not confirm the acceptance in time")
        if reason := checks.refusal(taken, await self._facts()):
            return self._result(taken, REFUSED, reason)
        return await (self._reboot if taken.order.remedy == "reboot" else self._burn_in)(taken)

    async def resume(self, taken: TakenRepair) -> Draft | None:
        await self._until(lambda: self.bus.watch.current and self.spool.own_events_stored)
        has_booted = self.abilities.boot_id != taken.order.boot_id
        if self._is_over(taken):
            return None
        if taken.order.remedy == "burn-in" and has_booted:
            return self._result(taken, FAILED, "the node went down during it")
        if has_booted:
            return await self._verify_boot(taken)
        if taken.order.remedy == "burn-in" or not self._is_under_way(taken):
            return self._result(taken, REFUSED, "the agent was restarted")
        return await self._await_boot(taken)

    async def _reboot(self, taken: TakenRepair) -> Draft | None:
        chips, command = self.chips.settings.chips, self.abilities.commands.reboot
        log.warning("rebooting the node")
        if command and (failure := await self._run_reboot_command(taken, command)):
            return failure
        if isinstance(chips, SimulatedChips):
            SimulatedHardware(chips.folder).reboot()
        return await self._await_boot(taken)

    async def _run_reboot_command(self, taken: TakenRepair, command: Sequence[str]) -> Draft | None:
        """Return the failure, if the command fails. It is left to run if the agent is stopped."""
        with os.fdopen(memfd_create("reboot"), "w+b") as output:
            try:
                process = _start(command, output)
            except OSError as error:
                return self._result(taken, FAILED, f"cannot run {command[0]}: {error.strerror}")
            if not await self._until(lambda: process.poll() is not None, taken.order.deadline):
                process.kill()
                reason = f"{command[0]} had not ended by the deadline"
            elif 0 < process.returncode <= _HIGHEST_PLAIN_STATUS:
                reason = f"{command[0]} {describe_status(process.returncode)}"
            else:
                return None  # a shutdown may well kill the command that began it
            output.seek(max(0, output.seek(0, os.SEEK_END) - repairs.LONGEST_OUTPUT))
            printed = tail(output.read(repairs.LONGEST_OUTPUT))
        last_line = printed.rpartition("\n")[2]
        return self._result(taken, FAILED, reason + f": {last_line}" * bool(last_line), printed)

    async def _await_boot(self, taken: TakenRepair) -> Draft | None:
        """Wait for the node to go down. This returns only if it does not."""
        if await self._until(lambda: self._is_over(taken), taken.order.deadline):
            return None
        return self._result(taken, FAILED, "the node has the same boot id at the deadline")

    async def _verify_boot(self, taken: TakenRepair) -> Draft:
        """Give every source the time to look, and then say whether the order's faults are gone."""
        chips, order, settle_s = self.chips, taken.order, self.abilities.commands.settle

        def all_have_looked() -> bool:
            return (
                chips.health.all_read and not chips.maybe_booting() and self.sources_have_looked()
            )

        await self._until(all_have_looked, order.deadline)
        if order.faults:
            settle_s = settle_s or (_SIMULATED_SETTLE_S if chips.settings.simulated else _SETTLE_S)
            await asyncio.sleep(min(settle_s, order.deadline - self.bus.connection.now()))
        if not chips.health.all_read:
            return self._result(taken, FAILED, "the node has booted, but cannot read its chips")
        if left := checks.unmended(order, {*map(target_of, self._problems())}):
            return self._result(taken, FAILED, f"the node has booted, but still has {left}")
        return self._result(taken, DONE, "")

    async def _burn_in(self, taken: TakenRepair) -> Draft:
        commands, began = self.abilities.commands, time.monotonic()
        known = {target_of(each) for each in self._problems() if each.impact >= Impact.HOLD}
        found: dict[str, None] = {}  # the faults that have come since, even if they went again

        def why_stop() -> str | None:
            found.update(dict.fromkeys(self._new_faults(known)))
            return f"it brought out {', '.join(found)}" if found else self._why_withdrawn(taken)

        log.warning("starting the burn-in")
        self.abilities.forget_replaced()
        burn_in = BurnIn(self.chips.holders, self._environment(), why_stop)
        failure = await burn_in.run(commands.burn_in, commands.burn_in_timeout)
        if not failure:  # one more reading of the chips, for a fault that came at the very end
            await asyncio.sleep(min(self.chips.settings.poll_s, _LONGEST_POLL_S))
            failure = why_stop()
        is_stopped = not found and self._why_withdrawn(taken)
        kind = DONE if not failure else REFUSED if is_stopped else FAILED
        output = burn_in.output if kind is FAILED else ""
        return self._result(taken, kind, failure or "", output, time.monotonic() - began)

    def _new_faults(self, known: set[repairs.RepairTarget]) -> list[str]:
        """Name the faults that would keep work off the node, and that are surely its own."""
        state = self.bus.state()
        problems = (as_silenced(each, state.silences if state else ()) for each in self._problems())
        grave = (each for each in problems if each.impact >= Impact.HOLD and not each.shared_cause)
        return [each.summary for each in grave if target_of(each) not in known]

    def _why_withdrawn(self, taken: TakenRepair) -> str | None:
        """Say why a burn-in is no longer wanted. One goes on while the bus is away."""
        if (state := self.bus.state()) is None:
            return None
        if state.in_maintenance:
            return "the node is in maintenance"
        if taken.order.asked and asker(state, taken.order.asked) is None:
            return "the operator has withdrawn the request"
        return None if checks.is_open(taken, state) else "the order is no longer open"

    def _environment(self) -> dict[str, str]:
        """Tell the commands which chips are in service, so that they can leave out the rest."""
        state = self.bus.state()
        problems = state.problems if state else self._problems()
        out = {each.device for each in problems if each.impact >= Impact.HOLD}
        devices = (chip.device for chip in self.chips.health.chips if chip.device not in out)
        return {"BURN_IN_NODE": self.bus.node, "BURN_IN_DEVICES": ",".join(map(str, devices))}

    def _problems(self) -> list[Problem]:
        """List the node's problems as the agent has them, which the bus may not have yet."""
        return [*filter(None, map(read_problem, self.chips.conditions.held.values()))]

    async def _facts(self) -> checks.RepairFacts:
        chips = self.chips
        devices = [chip.device for chip in chips.health.chips]
        listing = await chips.monitor.holders(devices, chips.settings.probe_timeout_s)
        if sees_holders := any(pids is not None for pids in listing.values()):
            chips.holders.add_listed(listing)
        pids = {pid for listed in listing.values() for pid in listed or ()}
        # A chip that has dropped lists nobody, so its last known holders count too.
        pids |= {each.key[0] for _, each in chips.holders if each.is_alive()}
        jobs = [each.job for each in self.bindings if each.pid]  # a rank table outlives its job
        welcome = self.bus.connection.welcome
        return checks.RepairFacts(
            now=self.bus.connection.now(),
            bus=self.bus.state(),
            boot_id=self.abilities.boot_id,
            remedies=self.abilities.remedies,
            faults={*map(target_of, self._problems())},
            users=[*jobs, *(f"process {pid}" for pid in pids)],
            sees_holders=sees_holders,
            in_maintenance=chips.health.in_maintenance,
            restored_at=welcome.restored if welcome else None,
        )

    def _is_under_way(self, taken: TakenRepair) -> bool:
        state = self.bus.state()
        return state is not None and checks.is_under_way(taken, state)

    def _is_over(self, taken: TakenRepair) -> bool:
        state = self.bus.state()
        return state is not None and not checks.is_open(taken, state)

    async def _until(self, is_true: Callable[[], object], deadline: float | None = None) -> bool:
        """Wait for a condition, or for a time on the bus's clock. Return whether it came true."""
        while not is_true():
            if deadline is not None and self.bus.connection.now() >= deadline:
                return False
            await asyncio.sleep(_POLL_S)
        return True

    def _result(
        self,
        taken: TakenRepair,
        kind: Kind[repairs.RepairResult],
        reason: str,
        output: str = "",
        took_s: float | None = None,
    ) -> Draft:
        log.info("%s: %s%s", taken.order.remedy, kind.name, f": {reason}" if reason else "")
        details = {"output": output, "took_s": took_s and round(took_s, 3)}
        boot_id = self.abilities.boot_id
        return checks.result(taken, kind, self.bus.node, reason, boot_id=boot_id, **details)


def _start(command: Sequence[str], output: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )

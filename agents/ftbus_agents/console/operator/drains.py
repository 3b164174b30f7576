"""Says how far an operator's drain has got on a node, and what it waits for. No I/O.

A node is empty when two witnesses agree. The scheduler has held it and has no job there
(GROUP_DRAINED), and the agent has no rank there and sees no process on a chip (HOLDERS_LISTED).
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ftbus.events.catalog import bus, operators, scheduling
from ftbus.hostlist import ranges
from ftbus_agents.console.broker import BrokerStatus
from ftbus_agents.console.phrases import clock_time
from ftbus_agents.control.election import CUT
from ftbus_agents.fleet import names
from ftbus_agents.fleet.availability import drained
from ftbus_agents.fleet.holds import hold_id, operator_holds
from ftbus_agents.fleet.selector import Selector, parse_selector
from ftbus_agents.fleet.state import Fleet, NodeState

_PROCESSES_NAMED = 4


class SchedulerMode(NamedTuple):
    """Whether a scheduler leads, and where it acts."""

    runs: bool
    acts: bool
    only: Selector = Selector()  # its `text` is all there is of one that was too long to show


def scheduler_mode(broker: BrokerStatus) -> SchedulerMode:
    text = broker.scopes()[names.SCHEDULER_LEASE]
    only = Selector(text) if text and text.endswith(CUT) else parse_selector(text)
    runs = broker.controllers()[names.SCHEDULER_LEASE] is not None
    return SchedulerMode(runs, names.SCHEDULER_LEASE in broker.acting(), only)


@dataclass(frozen=True, slots=True)
class DrainProgress:
    """One node of a drain. Its fields are keys of `node drain --json`."""

    node: str
    hold: str
    empty: bool
    waits_for: list[str]
    stuck: str | None  # why waiting cannot help
    notes: list[str]


def drain_progress(
    fleet: Fleet, name: str, id: str, scheduler: SchedulerMode | None, managed: Collection[str]
) -> DrainProgress:
    """`scheduler` is None to go by the agent alone. `managed` are the scheduler's jobs so far."""
    node = fleet.node(name)
    hold = next((each for each in operator_holds(node) if hold_id(each.event) == id), None)
    if hold is None:
        return DrainProgress(name, id, False, [], "someone has ended the drain", [])
    inactive = why_scheduler_is_no_help(node, scheduler) if scheduler else "no scheduler is asked"
    # Without --act a scheduler still reports jobs, and a person may have drained the node by hand.
    by_hand = bool(
        scheduler
        and scheduler.runs
        and node.get(scheduling.NODE_HELD, name, scheduling.FOREIGN_HOLD)
    )
    confirmed = drained(node, hold.event) is not None
    waits = list(_jobs(fleet, node, managed, may_move=not inactive, confirmed=confirmed))
    if not (waits or inactive or confirmed):
        waits.append("the scheduler, to hold the node and to find no job there")
    waits = waits or list(_processes(node))
    stuck = None
    if node.lost:
        stuck = "its agent is silent, so nobody can tell that it is empty"
    elif scheduler and inactive and not by_hand:
        stuck = f"{inactive}, so nothing moves its jobs or keeps new ones away"
    notes = list(_notes(fleet, node, is_waiting=bool(waits)))
    return DrainProgress(name, id, not (waits or stuck), waits, stuck, notes)


def why_scheduler_is_no_help(node: NodeState, scheduler: SchedulerMode) -> str | None:
    if not scheduler.runs:
        return "no scheduler is running"
    if not scheduler.acts:
        return "the scheduler has no --act"
    if not scheduler.only.matches(node.name, node.labels):
        return f"it is outside the scheduler's --only {scheduler.only.text}"
    warnings = node.all(scheduling.SCHEDULER_WARNING)
    return "the cluster manager has no node of that name" if warnings else None


def _jobs(
    fleet: Fleet, node: NodeState, managed: Collection[str], *, may_move: bool, confirmed: bool
) -> Iterator[str]:
    for job in sorted({job or "" for _, job, _ in node.chip_users()}):
        if job not in managed and (confirmed or not may_move):
            yield f"job {job}, which is not the scheduler's: nothing will move it"
        else:
            yield f"job {job}, {_job_state(fleet, job) if may_move else 'which nothing will move'}"


def _job_state(fleet: Fleet, job: str) -> str:
    for page in fleet.all(bus.OPERATOR_NEEDED):
        if page.event.job == job and names.UNMOVED_PAGES.has(page.event):
            return f"which cannot be moved. {page.payload.reason}"
    if any(each.event.job == job for each in fleet.all(scheduling.JOB_MOVING)):
        return "which is being moved"
    for order in fleet.all(scheduling.JOB_EVACUATE):
        if order.event.job == job:
            return f"which has until {clock_time(order.payload.deadline)} to checkpoint and leave"
    return "which is still there"


def _processes(node: NodeState) -> Iterator[str]:
    """Yield what only the agent knows of."""
    for report in node.all(scheduling.RANKS_REPORTED):
        if None in report.payload.statuses.values():
            yield f"job {report.event.job}, whose ranks are still running"
    for page in node.all(bus.OPERATOR_NEEDED):
        if names.UNKILLABLE_PAGES.has(page.event):
            yield f"pid {names.UNKILLABLE_PAGES.suffix(page.event)}, which survives SIGKILL"
    answers = node.all(operators.HOLDERS_LISTED)
    if not answers and node.inventory and node.inventory.lists_holders:
        yield "its agent, to list the processes on its chips"
    chips: dict[tuple[int | None, str], list[int]] = {}
    for holder in (holder for each in answers for holder in each.payload.holders):
        chips.setdefault((holder.pid, holder.command), []).append(holder.device)
    for (pid, command), devices in list(chips.items())[:_PROCESSES_NAMED]:
        yield f"pid {pid} ({command}), which has chip {ranges(devices)} open: nothing will end it"


def _notes(fleet: Fleet, node: NodeState, *, is_waiting: bool) -> Iterator[str]:
    if is_waiting and fleet.paused:
        yield "automation is paused, but a drain is a person's order, and goes on"
    for warning in fleet.all(scheduling.SCHEDULER_WARNING) if is_waiting else ():
        if names.UNREADABLE_WARNING.has(warning.event):
            yield warning.payload.reason
    blind = next((each.payload.reason for each in node.all(operators.HOLDERS_LISTED)), "")
    if node.inventory and not node.inventory.lists_holders:
        blind = "its agent is of the first release"
    if blind and not is_waiting:
        yield f"a process that ftbus was not told of may still have a chip open: {blind}"

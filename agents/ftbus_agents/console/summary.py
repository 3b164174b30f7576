"""Sums the fleet up, worst first: what `status` prints and `top` keeps up to date. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ftbus import Event, Severity, catalog
from ftbus.events.catalog import bus, operators, outages, repairs, resets, scheduling
from ftbus.health import Problem
from ftbus_agents.console.broker import CONTROLLERS, BrokerStatus
from ftbus_agents.console.operator import nodes
from ftbus_agents.console.phrases import began_at, clock_time, counted, describe, payload_of
from ftbus_agents.control.outages import recorded_outages
from ftbus_agents.fleet.closing import next_steps
from ftbus_agents.fleet.holds import ends_at, hold_id, pause_id
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.names import SILENCES
from ftbus_agents.fleet.repairs import reboot_under_way
from ftbus_agents.fleet.repeats import describe_flag, flag_of, record_of
from ftbus_agents.fleet.silences import OpenSilence, silence_over
from ftbus_agents.fleet.state import ConditionSet, Fleet, NodeState
from ftbus_agents.repair.planner import LEASE as RESET_LEASE

# The states of `nodes.summarize`, worst first.
NODE_STATES = (
    "lost", "unknown", "unmanaged", "degraded", "resetting", "rebooting", "held", "maintenance",
    "verifying", "ready",
)  # fmt: skip

# The sections of the summary, with the conditions that each lists. "faults" lists the problems.
_KINDS: dict[str, tuple[catalog.Kind[Any], ...]] = {
    "pages": (bus.OPERATOR_NEEDED,),
    "pauses": (bus.AUTOMATION_PAUSED,),
    "outages": (outages.OUTAGE_DETECTED,),
    "faults": (),
    "failed_sources": (catalog.node.SOURCE_FAILED,),
    "refused_reloads": (bus.RELOAD_REFUSED,),
    "silent": (bus.CLIENT_LOST,),
    "scheduler_warnings": (scheduling.SCHEDULER_WARNING,),
    "resets": (
        resets.RESET_REQUESTED, resets.RESET_ORDERED, resets.RESET_DONE, resets.RESET_FAILED,
    ),
    "repairs": (
        repairs.REPAIR_ASKED, repairs.REPAIR_REQUESTED, repairs.REPAIR_ORDERED, repairs.REPAIR_DONE,
        repairs.REPAIR_FAILED,
    ),
    "deferred": (
        resets.RESET_DEFERRED, resets.ISOLATION_DEFERRED, resets.RESET_REFUSED, resets.JOB_BLAMED,
        repairs.REPAIR_DEFERRED, repairs.REPAIR_REFUSED,
    ),
    "planned": (
        resets.RESET_PLANNED, resets.ISOLATION_PLANNED, bus.PAUSE_PLANNED,
        scheduling.HOLD_PLANNED, scheduling.MOVE_PLANNED, repairs.REPAIR_PLANNED,
    ),
    "holds": (resets.DEVICE_ISOLATED, scheduling.NODE_HELD),
    "flagged": (),
    "silences": (operators.FAULTS_SILENCED,),
}  # fmt: skip
_RANKING = {severity: -position for position, severity in enumerate(Severity)}
# A later kind overrules an earlier one.
_JOB_STATES: tuple[tuple[catalog.Kind[Any], str], ...] = (
    (scheduling.JOB_SUBMITTED, "waiting"),
    (scheduling.JOB_STARTED, "running"),
    (scheduling.JOB_WAITING, "waiting"),
    (scheduling.JOB_STATE_UNKNOWN, "unknown"),
    (scheduling.JOB_EVACUATE, "evacuating"),
    (scheduling.JOB_MOVING, "moving"),
    (scheduling.JOB_STOPPING, "stopping"),
)
_JOB_ORDER = ("unknown", "moving", "evacuating", "waiting", "stopping", "running")


@dataclass(frozen=True, slots=True)
class SummaryRow:
    """An open condition, as one line of a section. Its fields are keys of `status --json`."""

    section: str
    seq: int
    name: str
    severity: Severity
    node: str | None
    job: str | None
    ranks: tuple[int, ...]
    since: float  # when the trouble began
    text: str
    payload: dict[str, Any]
    id: str | None = None  # by which a hold, a pause or a silence is ended
    silenced_by: str | None = None  # the id of a silence that covers it


@dataclass(frozen=True, slots=True)
class JobRow:
    """A job, with its state and the number of its nodes. Its fields are keys of the JSON."""

    job: str
    state: str
    nodes: int
    reason: str


@dataclass(frozen=True, slots=True)
class NodeOverview:
    """One node's part of the summary: its state, and a row for each condition worth showing."""

    summary: nodes.NodeSummary
    items: list[SummaryRow]
    sort_key: tuple[int, int, str]  # puts the worst node first


@dataclass(frozen=True, slots=True)
class FleetSummary:
    """Everything that `status` shows, as it stood at one time."""

    time: float
    broker: BrokerStatus
    nodes: dict[str, int]  # by state
    chips: dict[str, int]  # by state
    items: dict[str, list[SummaryRow]]  # by section, each worst first
    jobs: list[JobRow]
    breaker: str

    @property
    def warnings(self) -> list[str]:
        """What is wrong with the bus or its controllers, or with this user's view of them."""
        found = list(filter(None, [self.broker.blind_spot]))
        if self.broker.disk_full:
            found.append("The broker's disk is full: it takes no events.")
        found += [
            f"No {name} is running: {CONTROLLERS[name]}, and its plans may be stale."
            for name, holder in self.broker.controllers().items()
            if holder is None
        ]
        return found


def summarize_fleet(fleet: Fleet, broker: BrokerStatus, now: float) -> FleetSummary:
    """Sum the fleet up. Only the nodes that have changed since the last call are read again."""
    views = NODE_OVERVIEWS.of(fleet).values()
    states = Counter(view.summary.state for view in views)
    items: dict[str, list[SummaryRow]] = {section: [] for section in _KINDS}
    for item in chain(_items(fleet, None), *(view.items for view in views)):
        items[item.section].append(item)
    affected = {opened.event.seq: len(names) for opened, names in recorded_outages(fleet)}
    items["outages"] = [
        replace(each, text=f"{counted(affected[each.seq], 'node')}: {each.text}")
        for each in items["outages"]
    ]
    for some in items.values():
        some.sort(key=lambda item: (_RANKING[item.severity], item.since, item.seq))
    return FleetSummary(
        now,
        broker,
        {state: states[state] for state in NODE_STATES if states[state]},
        {each: sum(view.summary.chips[each] for view in views) for each in nodes.CHIP_STATES},
        items,
        _jobs(fleet, views),
        _breaker_state(fleet, broker),
    )


def _breaker_state(fleet: Fleet, broker: BrokerStatus) -> str:
    if fleet.get(bus.AUTOMATION_PAUSED, None, bus.BREAKER_PAUSE):
        return "tripped"
    if broker.controllers()[RESET_LEASE] is None:
        return "off"
    return "would trip" if fleet.all(bus.PAUSE_PLANNED) else "armed"


def _jobs(fleet: Fleet, views: Iterable[NodeOverview]) -> list[JobRow]:
    node_counts = Counter(job for view in views for job in view.summary.jobs)
    states = dict.fromkeys(node_counts, ("running", ""))
    for kind, state in _JOB_STATES:
        for each in fleet.all(kind):
            if each.event.job:
                states[each.event.job] = (state, getattr(each.payload, "reason", None) or "")
    jobs = [JobRow(job, state, node_counts[job], reason) for job, (state, reason) in states.items()]
    return sorted(jobs, key=lambda each: (_JOB_ORDER.index(each.state), each.job))


def _overview(node: NodeState) -> NodeOverview:
    summary, items = nodes.summarize(node), list(_items(node, node.name))
    worst = min((_RANKING[each.severity] for each in items if each.section == "faults"), default=1)
    return NodeOverview(summary, items, (NODE_STATES.index(summary.state), worst, node.name))


# `NODE_OVERVIEWS.of(fleet)` gives each node's overview, by its name.
NODE_OVERVIEWS = NodeIndex(_overview)


def _items(conditions: ConditionSet, node: str | None) -> Iterator[SummaryRow]:
    """Yield the conditions of one node, or with None those of no node, section by section."""
    silences = conditions.silences if isinstance(conditions, NodeState) else ()
    for section, kinds in _KINDS.items():
        events = [each.event for kind in kinds for each in conditions.all(kind)]
        if section == "faults":  # an isolation is a decision, and is listed with the holds
            problems = (each for each in conditions.problems if each.event.node == node)
            for each in sorted(problems, key=lambda each: each.kind):
                if each.kind != "isolation":
                    yield _fault_item(each, silences)
        if section == "flagged" and isinstance(conditions, NodeState):
            yield from _flag_item(conditions)
        if section == "silent" and isinstance(conditions, NodeState) and _may_be_off(conditions):
            continue
        yield from (_item(section, event, silences) for event in events if event.node == node)


def _flag_item(node: NodeState) -> Iterator[SummaryRow]:
    if (flag := flag_of(node)) and (record := record_of(node)):
        since = min((each.faults[0].since for each in flag.incidents), default=record.stored_at)
        row = _item("flagged", record.event, ())
        yield replace(row, severity=Severity.WARNING, since=since, text=describe_flag(flag))


def _may_be_off(node: NodeState) -> bool:
    return node.in_maintenance or reboot_under_way(node) is not None


def _fault_item(problem: Problem, silences: Sequence[OpenSilence]) -> SummaryRow:
    row = _item("faults", problem.event, silences)
    return replace(row, text=f"{row.text}; {next_steps(problem)}") if problem.node_fault else row


def _item(section: str, event: Event, silences: Sequence[OpenSilence]) -> SummaryRow:
    payload, since, text = payload_of(event), began_at(event), describe(event)
    id = None
    if isinstance(payload, bus.Silence):
        since -= payload.silent_s
    elif isinstance(payload, outages.Outage):
        since = min(since, payload.detected)
    elif bus.PAUSE_PLANNED.matches(event):
        text = f"trip the breaker: {text}"
    elif bus.AUTOMATION_PAUSED.matches(event):
        id = pause_id(event)
        text = f"paused by {event.user}: {text} [{id}]" if id else f"paused by the breaker: {text}"
    elif isinstance(payload, scheduling.Hold) and scheduling.NODE_HELD.matches(event):
        id = hold_id(event)
        purpose = "maintenance " * payload.maintenance + "drain " * bool(payload.drain)
        text += _signature(event, purpose + id, payload.lasts_s) if id else ""
    elif isinstance(payload, operators.SilenceRule):
        id = SILENCES.suffix(event)
        text += _signature(event, id, payload.lasts_s)
    elif isinstance(payload, resets.ResetResult | resets.ResetOrder):
        text = f"{event.name.upper().removeprefix('RESET_').lower()}: {text}"
    elif isinstance(payload, repairs.RepairResult | repairs.RepairOrder):
        text = f"{event.name.upper().removeprefix('REPAIR_').lower()}: {text}"
    silenced_by = None
    if silence := silence_over(event, silences):
        silenced_by = SILENCES.suffix(silence.event)
        text = f"SILENCED {text}"
    return SummaryRow(
        section, event.seq, event.name.upper(), event.severity, event.node, event.job,
        event.ranks, since, text, event.payload, id, silenced_by,
    )  # fmt: skip


def _signature(event: Event, id: str, lasts_s: float | None) -> str:
    until = ends_at(event, lasts_s)
    return f" ({event.user}) [{id}{f', until {clock_time(until)}' if until else ''}]"

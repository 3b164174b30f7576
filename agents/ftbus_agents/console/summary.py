"""Sums the fleet up, worst first: what `status` prints and `top` keeps up to date. No I/O."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ftbus import Event, Severity, catalog
from ftbus.events.catalog import bus, operators, outages, repairs, resets, scheduling
from ftbus.health import Problem, read_problem
from ftbus_agents.console.broker import CONTROLLERS, BrokerStatus
from ftbus_agents.console.operator import nodes
from ftbus_agents.console.phrases import clock_time, counted, describe_parsed, onset_of
from ftbus_agents.control.outages import recorded_outages
from ftbus_agents.fleet.closing import next_steps
from ftbus_agents.fleet.holds import ends_at, hold_id, pause_id
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.names import RESET_LEASE, SILENCES
from ftbus_agents.fleet.repairs import reboot_under_way
from ftbus_agents.fleet.repeats import describe_flag, flag_of, record_of
from ftbus_agents.fleet.silences import OpenSilence, silence_over
from ftbus_agents.fleet.state import AnyCondition, ConditionSet, Fleet, NodeState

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
    "recoveries": (catalog.recovery.JOB_RECOVERING,),
    "slow_ranks": (catalog.stragglers.RANK_SLOW,),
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
_SECTION_OF = {kind.name: section for section, kinds in _KINDS.items() for kind in kinds}
_KIND_RANKING = {name: position for position, name in enumerate(_SECTION_OF)}
_SECTION_RANKING = {section: position for position, section in enumerate(_KINDS)}
_STATE_RANKING = {state: position for position, state in enumerate(NODE_STATES)}
_RANKING = {severity: -position for position, severity in enumerate(Severity)}
# A later kind overrules an earlier one.
_JOB_STATES: tuple[tuple[catalog.Kind[Any], str], ...] = (
    (scheduling.JOB_SUBMITTED, "waiting"),
    (scheduling.JOB_STARTED, "running"),
    (scheduling.JOB_WAITING, "waiting"),
    (scheduling.JOB_STATE_UNKNOWN, "unknown"),
    (catalog.recovery.JOB_RECOVERING, "recovering"),
    (scheduling.JOB_EVACUATE, "evacuating"),
    (scheduling.JOB_MOVING, "moving"),
    (scheduling.JOB_STOPPING, "stopping"),
)
_JOB_ORDER = ("unknown", "moving", "evacuating", "recovering", "waiting", "stopping", "running")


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


class NodeOverview:
    """One node's part of the summary: its state, and a row for each condition worth showing."""

    __slots__ = ("_node", "_summary", "items", "name", "sort_key", "tally")

    def __init__(self, node: NodeState) -> None:
        self._node, self.name, self.tally = node, node.name, nodes.tally(node)
        self._summary: nodes.NodeSummary | None = None
        self.items: Sequence[SummaryRow] = ()
        worst = 1
        if not node.is_untroubled:
            self.items = _items(node)
            faults = (each for each in self.items if each.section == "faults")
            worst = min((_RANKING[each.severity] for each in faults), default=1)
        self.sort_key = (_STATE_RANKING[self.tally.state], worst, node.name)  # the worst is first

    @property
    def labels(self) -> Mapping[str, str]:
        return self._node.labels

    @property
    def summary(self) -> nodes.NodeSummary:
        """The node's row of `node list`, which is worded only for the nodes that are looked at."""
        if self._summary is None:
            self._summary = nodes.summarize(self._node)
        return self._summary


@dataclass(frozen=True, slots=True, repr=False)  # asyncio.run would write its result out, twice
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


def summarize_fleet(
    fleet: Fleet, broker: BrokerStatus, now: float, others: Counter[nodes.NodeTally] | None = None
) -> FleetSummary:
    """Sum the fleet up. Only the nodes that have changed since the last call are read again.

    `others` counts the untroubled nodes that `census.py` has left out of the fleet.
    """
    views = NODE_OVERVIEWS.of(fleet).values()
    states, chips, job_nodes = Counter[str](), Counter[str](), Counter[str]()
    tallies = Counter([view.tally for view in views])
    tallies.update(others)
    for tally, count in tallies.items():
        states[tally.state] += count
        for state, in_state in zip(nodes.CHIP_STATES, tally.chips, strict=True):
            chips[state] += count * in_state
        for job in tally.jobs:
            job_nodes[job] += count
    items: dict[str, list[SummaryRow]] = {section: [] for section in _KINDS}
    for item in chain(_items(fleet.nodeless), *(view.items for view in views if view.items)):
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
        {each: chips[each] for each in nodes.CHIP_STATES},
        items,
        _jobs(fleet, job_nodes),
        _breaker_state(fleet, broker),
    )


def _breaker_state(fleet: Fleet, broker: BrokerStatus) -> str:
    if fleet.get(bus.AUTOMATION_PAUSED, None, bus.BREAKER_PAUSE):
        return "tripped"
    if broker.controllers()[RESET_LEASE] is None:
        return "off"
    return "would trip" if fleet.all(bus.PAUSE_PLANNED) else "armed"


def _job_reason(payload: catalog.Payload) -> str:
    if isinstance(payload, scheduling.Grant):
        return payload.why_here
    return getattr(payload, "reason", None) or ""


def _jobs(fleet: Fleet, node_counts: Counter[str]) -> list[JobRow]:
    states = dict.fromkeys(node_counts, ("running", ""))
    for kind, state in _JOB_STATES:
        for each in fleet.all(kind):
            if each.event.job:
                states[each.event.job] = (state, _job_reason(each.payload))
    jobs = [JobRow(job, state, node_counts[job], reason) for job, (state, reason) in states.items()]
    return sorted(jobs, key=lambda each: (_JOB_ORDER.index(each.state), each.job))


# `NODE_OVERVIEWS.of(fleet)` gives each node's overview, by its name.
NODE_OVERVIEWS = NodeIndex(NodeOverview)


def _items(conditions: ConditionSet) -> list[SummaryRow]:
    """List the conditions of one node, or those of no node, section by section."""
    node = conditions if isinstance(conditions, NodeState) else None
    silences = node.silences if node else ()
    # An isolation is a decision, and is listed with the holds.
    problems = sorted(conditions.problems, key=lambda each: each.kind)
    rows = [_fault_item(conditions, e, silences) for e in problems if e.kind != "isolation"]
    listed = (each for each in conditions.conditions.values() if each.kind in _SECTION_OF)
    for each in sorted(listed, key=lambda each: _KIND_RANKING[each.kind]):
        section = _SECTION_OF[each.kind]
        if not (section == "silent" and node and _may_be_off(node)):
            rows.append(_item(section, each, silences))
    rows += _flag_item(node) if node else ()
    return sorted(rows, key=lambda each: _SECTION_RANKING[each.section])


def _flag_item(node: NodeState) -> Iterator[SummaryRow]:
    if (flag := flag_of(node)) and (record := record_of(node)):
        since = min((each.faults[0].since for each in flag.incidents), default=record.stored_at)
        row = _item("flagged", record, ())
        yield replace(row, severity=Severity.WARNING, since=since, text=describe_flag(flag))


def _may_be_off(node: NodeState) -> bool:
    return node.in_maintenance or reboot_under_way(node) is not None


def _fault_item(
    conditions: ConditionSet, problem: Problem, silences: Sequence[OpenSilence]
) -> SummaryRow:
    key = problem.event.key
    assert key is not None
    row = _item("faults", conditions.conditions[key], silences)
    return replace(row, text=f"{row.text}; {next_steps(problem)}") if problem.node_fault else row


def _item(section: str, opened: AnyCondition, silences: Sequence[OpenSilence]) -> SummaryRow:
    event, payload, problem = opened.event, opened.payload, opened.problem
    if problem and problem.in_outage:  # the row gives the fault as it was reported
        problem = read_problem(event)
    since, text = onset_of(event, problem), describe_parsed(event, payload, problem)
    id = None
    if isinstance(payload, bus.Silence):
        since -= payload.silent_s
    elif isinstance(payload, outages.Outage):
        since = min(since, payload.detected)
    elif opened.kind == bus.PAUSE_PLANNED.name:
        text = f"trip the breaker: {text}"
    elif opened.kind == bus.AUTOMATION_PAUSED.name:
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

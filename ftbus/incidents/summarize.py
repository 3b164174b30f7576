"""Makes the summary of one incident. docs/report.md defines its terms for users."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from ftbus.events.catalog import (
    bus,
    npu,
    outages,
    ranks,
    recovery,
    repairs,
    resets,
    scheduling,
    stragglers,
)
from ftbus.events.event import Event, Role
from ftbus.events.kinds import kind_of
from ftbus.health import Impact, Problem, Remedy, Scope, read_problem
from ftbus.incidents import cost
from ftbus.incidents.cost import Standing
from ftbus.incidents.grouping import Incident
from ftbus.incidents.periods import Period
from ftbus.incidents.shared_pages import covering_pages
from ftbus.incidents.summary import RACK_LABEL, FaultSummary, IdleChips, IncidentSummary, StoppedJob

MOST_BYTES = 256 * 1024  # of one summary, so that it fits a frame

# An incident is of the first of these kinds that any of its events has.
_KINDS = ("hardware", "unreadable", "lost-node", "job", "slow-rank")
_JOB_CODES: dict[object, str] = {
    ranks.FTB_MPI_PROCS_DEAD: "crash",
    ranks.FTB_MPI_PROCS_UNREACHABLE: "unreachable",
    ranks.FTB_MPI_PROCS_COMM_ERROR: "communication",
    ranks.RANKS_HUNG: "hang",
}
_RECOVERY_CODES = {"death": "crash", "hang": "hang", "unreachable": "unreachable"}
_CONTROL_SPACES = (scheduling.NODE_HELD.space, resets.RESET_CLOSED.space, bus.CLIENT_LOST.space)
_TEXT_CHARS = 120


class _Trouble(NamedTuple):
    """An event that is reason enough to report its incident."""

    kind: str
    event: Event
    fault: FaultSummary
    detect_s: float | None = None
    impact: Impact = Impact.NOTE


def summarize(incident: Incident, around: Sequence[Standing], now: float) -> IncidentSummary | None:
    """Return the summary, or None if nothing went wrong, as in a maintenance or a killed job.

    `around` has the inventories, allocations, bindings, holds, orders and shared pages around the
    incident. Whatever is still open lasts until `now`, which may be infinite.
    """
    by_node: dict[str | None, list[Standing]] = defaultdict(list)
    for standing in sorted(around, key=lambda each: each[0].seq):
        by_node[standing[0].node].append(standing)
    problems = {event.seq: found for event in incident.events if (found := read_problem(event))}
    troubles = [
        trouble
        for event in incident.events
        if (trouble := _trouble(event, problems.get(event.seq), by_node[event.node]))
    ]
    if not troubles:
        return None
    first_kind = min((each.kind for each in troubles), key=_KINDS.index)
    troubles = [each for each in troubles if each.kind == first_kind]
    worst = max(troubles, key=lambda each: each.impact)
    distinct: dict[object, _Trouble] = {}
    for each in [worst, *troubles]:
        fault = each.fault
        distinct.setdefault((each.event.node, fault.device, fault.component, fault.code), each)
    kind = _kind(incident, worst, problems.get(worst.event.seq))
    barred = [period for _, period in cost.barring_periods(incident, now)]
    back_at = max((end for _, end in barred), default=now)
    jobs, remedy = _stopped_jobs(incident, around, now), _remedy(incident)
    pages = covering_pages(incident, by_node[None], now)
    summary = IncidentSummary(
        seq=worst.event.seq,
        began=incident.first.stored.timestamp(),
        ended=now if incident.open else incident.last_step_at,
        kind=kind,
        faults=[_located(each, by_node[each.event.node]) for each in distinct.values()],
        is_failure=kind not in ("job", "slow-rank") and bool(barred or jobs),
        detect_s=troubles[0].detect_s,
        repair_s=back_at - min(barred)[0] if back_at < now else None,
        remedy=remedy,
        person="paged" if pages else _why_a_person(incident, problems.values(), remedy),
        out_of_service=_out_of_service(incident, around, now),
        jobs=jobs,
    )
    return _within_limit(summary)


def _trouble(event: Event, problem: Problem | None, of_node: list[Standing]) -> _Trouble | None:
    if problem:
        return _hardware_trouble(problem)
    kind, reason = kind_of(event), str(event.payload.get("reason") or "")[:_TEXT_CHARS]
    if silence := bus.CLIENT_LOST.read(event):
        if _is_expected_to_be_silent(event.stored.timestamp(), of_node):
            return None
        fault = FaultSummary("agent-lost", "broker", description="the agent is silent")
        return _Trouble("lost-node", event, fault, silence.silent_s)
    start = recovery.JOB_RECOVERING.read(event)
    code = _RECOVERY_CODES.get(start.why) if start else _JOB_CODES.get(kind)
    if code and event.job:
        return _Trouble("job", event, FaultSummary(code, "ranks", description=reason))
    if slow := stragglers.RANK_SLOW.read(event):
        device = slow.devices[0] if len(slow.devices) == 1 else None
        fault = FaultSummary("slow", "ranks", device=device, description=reason)
        return _Trouble("slow-rank", event, fault)
    return None


def _hardware_trouble(problem: Problem) -> _Trouble | None:
    event = problem.event
    if problem.impact is Impact.NOTE and problem.remedy is Remedy.NONE:
        return None
    fault = FaultSummary(
        code=problem.code or ("isolated" if problem.kind == "isolation" else "unreadable"),
        source=problem.node_fault.source if problem.node_fault else "dcmi",
        level=str(problem.level or problem.impact),
        device=problem.device,
        die_id=problem.fault.die_id if problem.fault else None,
        component=problem.component,
        description=problem.reason[:_TEXT_CHARS],
    )
    if problem.kind == "probe":
        return _Trouble("unreadable", event, fault)
    stored = event.stored.timestamp()
    # A node whose clock is ahead, or a report with no sensible time, gives no figure.
    detect_s = stored - problem.first if problem.first and 0 < problem.first <= stored else None
    impact = problem.impact if problem.code else Impact.NOTE  # an isolation only follows a fault
    return _Trouble("hardware", event, fault, detect_s, impact)


def _is_expected_to_be_silent(time: float, of_node: list[Standing]) -> bool:
    """Whether the node was in maintenance, or was being rebooted on purpose."""
    standing = (event for event, (start, end) in of_node if start <= time <= end)
    return any(
        repairs.REPAIR_ORDERED.matches(event)
        or ((hold := scheduling.NODE_HELD.read(event)) and hold.maintenance)
        for event in standing
    )


def _kind(incident: Incident, worst: _Trouble, problem: Problem | None) -> str:
    if worst.kind != "hardware":
        return worst.kind
    if any(map(outages.OUTAGE_DETECTED.matches, incident.events)):
        return "outage"
    if any(map(resets.JOB_BLAMED.matches, incident.events)):
        return "job"
    return "node" if problem and problem.node_fault else "chip"


def _located(trouble: _Trouble, of_node: list[Standing]) -> FaultSummary:
    """Add the node, its rack and the die id. An inventory from after a swap names the wrong die."""
    fault, seq = trouble.fault, trouble.event.seq
    listed = [event for event, _ in of_node if npu.NPU_INVENTORY.matches(event)]
    earlier = [event for event in listed if event.seq < seq]
    fault.node = trouble.event.node
    if listed and (inventory := npu.NPU_INVENTORY.read(earlier[-1] if earlier else listed[0])):
        fault.rack = inventory.labels.get(RACK_LABEL, "")[:_TEXT_CHARS] or None
        dies = {chip.device: chip.die_id for chip in inventory.chips}
        if earlier and fault.device is not None:
            fault.die_id = fault.die_id or dies.get(fault.device)
    fault.die_id = fault.die_id and fault.die_id[:_TEXT_CHARS]
    return fault


def _remedy(incident: Incident) -> str:
    for event in reversed(incident.events):
        if resets.RESET_DONE.matches(event):
            return "reset"
        if (result := repairs.REPAIR_DONE.read(event)) and result.remedy != "burn-in":
            return str(result.remedy)
    return ""


def _why_a_person(incident: Incident, problems: Iterable[Problem], remedy: str) -> str:
    if any(map(bus.OPERATOR_NEEDED.matches, incident.events)):
        return "paged"
    if any(e.role == Role.OPERATOR and e.space in _CONTROL_SPACES for e in incident.events):
        return "an operator acted"
    is_outage = any(map(outages.OUTAGE_DETECTED.matches, incident.events))
    for each in problems:
        if each.remedy is Remedy.REPAIR or is_outage:
            return "no automatic remedy"
        # Such a fault does not clear by itself, so somebody has reset or rebooted by hand.
        stays = each.scope is Scope.GROUP or each.remedy is Remedy.REBOOT
        if stays and not remedy and not incident.open:
            return "mended outside ftbus"
    return ""


def _out_of_service(incident: Incident, around: Sequence[Standing], now: float) -> list[IdleChips]:
    devices: dict[tuple[str | None, Period], list[int]] = defaultdict(list)
    for (node, device), periods in cost.idle_periods(incident, around, now).items():
        for period in periods:
            devices[node, period].append(device)
    return [
        IdleChips(*period, len(some), node, tuple(sorted(some)))
        for (node, period), some in devices.items()
    ]


def _stopped_jobs(incident: Incident, around: Sequence[Standing], now: float) -> list[StoppedJob]:
    lost: dict[str | None, Counter[Period]] = defaultdict(Counter)
    for (job, _), periods in cost.stopped_periods(incident, around, now).items():
        lost[job].update(periods)
    # Ranks and their scheduler may have two names for the attempt that one start replaces.
    waits: dict[str | None, dict[int, float]] = {}
    for stop in cost.first_stops(incident):
        by_start = waits.setdefault(stop.job, {})
        end = cost.event_after_stop(incident, stop)
        if end and not scheduling.JOB_FINISHED.matches(end):
            by_start.setdefault(end.seq, (end.stored - stop.stored).total_seconds())
    return [
        StoppedJob(str(job), [IdleChips(*p, n) for p, n in lost[job].items()], [*took.values()])
        for job, took in waits.items()
    ]


def _within_limit(summary: IncidentSummary) -> IncidentSummary:
    """Shorten the lists of an incident that is as wide as a large fleet."""
    while len(msgspec.msgpack.encode(summary)) > MOST_BYTES:
        summary.is_partial = True
        summary.out_of_service = list(_pooled(summary.out_of_service))
        del summary.faults[len(summary.faults) // 2 + 1 :]
        named, rest = summary.jobs[: (half := (len(summary.jobs) - 1) // 2)], summary.jobs[half:]
        lost = [each for job in rest for each in job.lost]
        summary.jobs = [*named, StoppedJob("", list(_pooled(lost)), [])] if rest else []
    return summary


def _pooled(losses: list[IdleChips]) -> Iterator[IdleChips]:
    """Yield one loss for those that are over and one for the rest, with the same chip-hours."""
    for is_over in (True, False):
        some = [each for each in losses if math.isfinite(each.end) == is_over]
        if chips := sum(each.chips for each in some):
            start = sum(each.start * each.chips for each in some) / chips
            yield IdleChips(start, sum(each.end * each.chips for each in some) / chips, chips)

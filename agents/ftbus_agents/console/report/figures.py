"""Works out a period's figures. docs/report.md defines each of them. No I/O."""

import bisect
import math
import statistics
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct, field
from msgspec.structs import asdict

from ftbus.incidents.periods import Period, merged, overlap_s, without
from ftbus.incidents.summary import Coverage, DataGap, IdleChips, IncidentSummary
from ftbus_agents.console.report.fetch import IncidentHistory
from ftbus_agents.console.report.period import local, slices, utc_offset

_MOST_LISTED = 100  # of the worst nodes, chips and jobs
_ROUNDING_S = 0.001  # of an event's time, so that one at the very edge of the data is counted
# These say nothing against the hardware that they are seen on.
_NOT_OF_A_NODE = ("outage", "job")


class Durations(Struct):
    """A time that was measured `count` times. With none, the rest is unknown."""

    count: int
    mean_s: float | None = None
    median_s: float | None = None
    longest_s: float | None = None


class GroupTally(Struct):
    """The incidents that have one thing in common, and the chip-hours that they cost."""

    name: str
    incidents: int = 0
    failures: int = 0
    out_of_service: float = 0.0
    jobs_stopped: float = 0.0


class CodeTally(GroupTally):
    """The incidents whose worst fault had one code, with what its latest report said of it."""

    level: str = ""
    description: str = ""


class WorstNode(GroupTally):
    """A node's own incidents."""

    rack: str | None = None
    codes: list[str] = field(default_factory=list)


class WorstChip(Struct):
    """The incidents of one die in one place, so a card's replacement starts with none."""

    node: str
    device: int
    die_id: str | None
    first: float
    last: float
    incidents: int = 0
    failures: int = 0
    codes: list[str] = field(default_factory=list)


class JobTally(Struct):
    """What incidents did to the jobs of one name."""

    name: str
    incidents: int = 0
    jobs_stopped: float = 0.0


class TimeSlice(Struct):
    """A day of the period, or another unit of it. Its counts are None if it has no data."""

    label: str
    since: float
    until: float
    covered_s: float
    incidents: int | None
    failures: int | None


class PeriodFigures(Struct):
    """The figures of the part of a period that has data."""

    incidents: int
    failures: int
    still_open: int
    mtbf_s: float | None
    node_mtbf_s: float | None
    mean_nodes: float
    time_to_detect: Durations
    time_to_recover: Durations
    time_to_repair: Durations
    failures_over: int
    needed_no_person: int  # of those
    share_without_person: float | None
    out_of_service: float
    jobs_stopped: float
    by_kind: list[GroupTally]
    by_source: list[GroupTally]
    by_rack: list[GroupTally]
    by_code: list[CodeTally]
    worst_nodes: list[WorstNode]
    worst_chips: list[WorstChip]
    jobs_hit: list[JobTally]


class FleetReport(Struct):
    """Everything that `ftbus report` says. Its fields are the keys of the `--json` output."""

    since: float
    until: float
    utc_offset: str  # of the zone whose days and months these are, at the period's start
    covered_s: float
    no_data: list[DataGap]
    warnings: list[str]
    figures: PeriodFigures | None  # None if none of the period has data
    slice_unit: str
    slices: list[TimeSlice]


class _Share(Struct, gc=False):
    """An incident, with what the period counts of it."""

    incident: IncidentSummary
    is_counted: bool  # it began in the period
    idle_by_node: dict[str | None, float] = field(default_factory=dict)  # chip-hours
    stopped_by_job: dict[str, float] = field(default_factory=dict)
    out_of_service: float = 0.0
    jobs_stopped: float = 0.0


def make_report(history: IncidentHistory, period: Period) -> FleetReport:
    no_data = gaps_in(history.coverage, period)
    covered = _covered(no_data, period)
    counted = incidents_in(history, period)
    unit, parts = slices(*period)
    return FleetReport(
        *period,
        utc_offset(local(period[0])),
        overlap_s(*period, covered),
        no_data,
        history.warnings + _partial_warning(counted),
        _figures(history, counted, covered) if covered else None,
        unit,
        list(_time_slices(parts, counted, covered)),
    )


def gaps_in(coverage: Coverage, period: Period) -> list[DataGap]:
    """Return the parts of the period that have no data."""
    began = math.inf if coverage.began is None else coverage.began
    gaps = [
        DataGap(0, began, coverage.why_not_earlier if coverage.began else "nothing is on record"),
        *coverage.gaps,
        DataGap(max(began, coverage.through), math.inf, "the broker has yet to summarize it"),
    ]
    found, reached = [], period[0]
    for gap in gaps:
        if (start := max(gap.start, reached)) < (end := min(gap.end, period[1])):
            found.append(DataGap(start, reached := end, gap.reason))
    return found


def _covered(no_data: list[DataGap], period: Period) -> list[Period]:
    return without([period], merged((each.start, each.end) for each in no_data))


def incidents_in(history: IncidentHistory, period: Period) -> list[IncidentSummary]:
    """Return the incidents that began in the part of the period that has data, earliest first."""
    covered = _covered(gaps_in(history.coverage, period), period)
    found = (
        each
        for each in history.incidents
        if period[0] <= each.began < period[1]
        and any(start - _ROUNDING_S <= each.began <= end + _ROUNDING_S for start, end in covered)
    )
    return sorted(found, key=lambda each: (each.began, each.seq))


def _partial_warning(counted: list[IncidentSummary]) -> list[str]:
    partial = sum(each.is_partial for each in counted)
    said = f"Of the incidents, {partial:,} lost some events, or had too many nodes or jobs to list."
    return [said] if partial else []


def _time_slices(
    parts: list[tuple[str, Period]], counted: list[IncidentSummary], covered: list[Period]
) -> Iterator[TimeSlice]:
    times = [each.began for each in counted]
    for label, (start, end) in parts:
        some = counted[bisect.bisect_left(times, start) : bisect.bisect_left(times, end)]
        if covered_s := overlap_s(start, end, covered):
            failures = sum(each.is_failure for each in some)
            yield TimeSlice(label, start, end, covered_s, len(some), failures)
        else:
            yield TimeSlice(label, start, end, 0.0, None, None)


def _figures(
    history: IncidentHistory, counted: list[IncidentSummary], covered: list[Period]
) -> PeriodFigures:
    shares = _shares(history.incidents, counted, covered)
    failures = [each for each in counted if each.is_failure]
    over = [each for each in failures if each.ended < math.inf]
    unattended = sum(not each.person for each in over)
    covered_s = overlap_s(0, math.inf, covered)
    node_s = _node_seconds(history.coverage.fleet_sizes, covered)
    by_kind = _tallies(shares, lambda each: each.kind)
    recoveries = (took for each in failures for job in each.jobs for took in job.recovered_in_s)
    return PeriodFigures(
        incidents=len(counted),
        failures=len(failures),
        still_open=sum(each.ended == math.inf for each in counted),
        mtbf_s=covered_s / len(failures) if failures else None,
        node_mtbf_s=node_s / len(failures) if failures and node_s else None,
        mean_nodes=node_s / covered_s,
        time_to_detect=_durations(each.detect_s for each in failures),
        time_to_recover=_durations(recoveries),
        time_to_repair=_durations(each.repair_s for each in failures),
        failures_over=len(over),
        needed_no_person=unattended,
        share_without_person=unattended / len(over) if over else None,
        out_of_service=sum(each.out_of_service for each in by_kind),
        jobs_stopped=sum(each.jobs_stopped for each in by_kind),
        by_kind=by_kind,
        by_source=_tallies(shares, lambda each: each.faults[0].source),
        by_rack=_tallies(shares, rack_of),
        by_code=_by_code(shares),
        worst_nodes=_worst_nodes(shares),
        worst_chips=_worst_chips(counted),
        jobs_hit=_jobs_hit(shares),
    )


def rack_of(incident: IncidentSummary) -> str:
    racks = {each.rack for each in incident.faults}
    return "(several)" if len(racks) > 1 else racks.pop() or "(none)"


def _shares(
    incidents: list[IncidentSummary], counted: list[IncidentSummary], covered: list[Period]
) -> list[_Share]:
    """Give each incident the chip-hours that it cost in the covered time.

    While two incidents keep one chip out of service, the time goes to the one that did so first.
    """
    seqs = {each.seq for each in counted}
    shares = [_Share(each, each.seq in seqs) for each in incidents]
    idle = [(loss, share) for share in shares for loss in share.incident.out_of_service]
    counted_until: dict[str | None, dict[int, float]] = {}
    for loss, share in sorted(idle, key=lambda each: each[0].start):
        by_device = counted_until.setdefault(loss.node, {})
        starts = [max(loss.start, by_device.get(each, 0.0)) for each in loss.devices]
        for device, start in zip(loss.devices, starts, strict=True):
            by_device[device] = max(start, loss.end)
        chips_from = {at: starts.count(at) for at in set(starts)} or {loss.start: loss.chips}
        for start, chips in chips_from.items():
            hours = chips * overlap_s(start, loss.end, covered) / 3600
            share.idle_by_node[loss.node] = share.idle_by_node.get(loss.node, 0.0) + hours
            share.out_of_service += hours
    for share in shares:
        share.stopped_by_job = {e.job: chip_hours_in(e.lost, covered) for e in share.incident.jobs}
        share.jobs_stopped = sum(share.stopped_by_job.values())
    return [e for e in shares if e.is_counted or e.out_of_service or e.jobs_stopped]


def chip_hours_in(losses: Iterable[IdleChips], periods: list[Period]) -> float:
    return sum(each.chips * overlap_s(each.start, each.end, periods) for each in losses) / 3600


def _node_seconds(sizes: list[tuple[float, int]], covered: list[Period]) -> float:
    ends = [*(time for time, _ in sizes[1:]), math.inf]
    steps = zip(sizes, ends, strict=False)
    return sum(nodes * overlap_s(start, end, covered) for (start, nodes), end in steps)


def _durations(times: Iterable[float | None]) -> Durations:
    if not (known := [each for each in times if each is not None]):
        return Durations(0)
    return Durations(len(known), sum(known) / len(known), statistics.median(known), max(known))


def _tallies(shares: list[_Share], name_of: Callable[[IncidentSummary], str]) -> list[GroupTally]:
    found: dict[str, GroupTally] = {}
    for share in shares:
        name = name_of(share.incident)
        tally = found.get(name) or found.setdefault(name, GroupTally(name))
        _count(tally, share, share.out_of_service, share.jobs_stopped)
    return sorted(found.values(), key=lambda e: (-e.incidents, -e.out_of_service, e.name))


def _by_code(shares: list[_Share]) -> list[CodeTally]:
    latest = {each.incident.faults[0].code: each.incident.faults[0] for each in shares}
    return [
        CodeTally(**asdict(each), level=fault.level, description=fault.description)
        for each in _tallies(shares, lambda each: each.faults[0].code)
        for fault in [latest[each.name]]
    ]


def _count(tally: GroupTally, share: _Share, out_of_service: float, jobs_stopped: float) -> None:
    tally.incidents += share.is_counted
    tally.failures += share.is_counted and share.incident.is_failure
    tally.out_of_service += out_of_service
    tally.jobs_stopped += jobs_stopped


def _worst_nodes(shares: list[_Share]) -> list[WorstNode]:
    found: dict[str, WorstNode] = {}
    for share in (each for each in shares if each.incident.kind not in _NOT_OF_A_NODE):
        nodes: dict[str, WorstNode] = {}
        for fault in share.incident.faults:
            if name := fault.node:
                tally = nodes[name] = found.get(name) or found.setdefault(name, WorstNode(name))
                tally.rack = fault.rack or tally.rack
                tally.codes += [fault.code] * (fault.code not in tally.codes)
        for name, tally in nodes.items():
            stopped = share.jobs_stopped / len(nodes)
            _count(tally, share, share.idle_by_node.get(name, 0.0), stopped)
    worst = sorted(found.values(), key=lambda e: (-e.failures, -e.incidents, -e.out_of_service))
    return worst[:_MOST_LISTED]


def _worst_chips(counted: list[IncidentSummary]) -> list[WorstChip]:
    found: dict[tuple[str, int, str | None], WorstChip] = {}
    for incident in (each for each in counted if each.kind not in _NOT_OF_A_NODE):
        chips = {}
        for fault in incident.faults:
            if fault.node and fault.device is not None:
                key, time = (fault.node, fault.device, fault.die_id), incident.began
                chip = found.get(key) or found.setdefault(key, WorstChip(*key, time, time))
                chip.codes += [fault.code] * (fault.code not in chip.codes)
                chips[key] = chip
        for chip in chips.values():
            chip.incidents, chip.last = chip.incidents + 1, incident.began
            chip.failures += incident.is_failure
    return sorted(found.values(), key=lambda e: (-e.failures, -e.incidents, -e.last))[:_MOST_LISTED]


def _jobs_hit(shares: list[_Share]) -> list[JobTally]:
    found: dict[str, JobTally] = {}
    for share in shares:
        for name, hours in share.stopped_by_job.items():
            if name and (share.is_counted or hours):
                job = found.get(name) or found.setdefault(name, JobTally(name))
                job.incidents += share.is_counted
                job.jobs_stopped += hours
    return sorted(found.values(), key=lambda e: (-e.incidents, -e.jobs_stopped))[:_MOST_LISTED]

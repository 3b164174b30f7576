"""Counts a node's incidents, over all its chips and sources.

An *incident* is one spell of trouble. A fault joins the node's latest incident if it begins while
a fault of that incident keeps work away, or within an hour of that incident's last change. So a
fault that is reported for each job, spreads to other parts, or outlives a reboot counts once.

A fault is recorded as soon as it is seen, since it may be gone a moment later. If it then turns
out to be a job's doing, or one of many in the fleet, it is taken out again.
"""

from collections.abc import Iterable

from ftbus import catalog
from ftbus.health import Impact, Problem
from ftbus_agents.fleet import outages
from ftbus_agents.fleet.repairs import reboot_under_way
from ftbus_agents.fleet.repeats import record_of
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.reconcile import RepairPass

resets = catalog.resets

QUIET_S = 3600.0
MOST_INCIDENTS = 32
_FAULTS_KEPT = 4  # of each incident, which keeps the record far below an event's limit
_RESTATED_S = 5.0  # a fault's onset moves by less than this when its agent reports it again
_NO_RECORD = resets.IncidentRecord()


class IncidentCount:
    """One node's incidents as they stand now: the recorded ones that still count, and any new."""

    def __init__(self, view: NodeView, run: RepairPass) -> None:
        self._view, self._run = view, run
        opened = record_of(view.state)
        recorded = (opened and opened.payload.node) or _NO_RECORD
        releases = [each.stored_at for each in view.state.all(resets.NODE_PARDONED)]
        if opened and recorded.released is not None:
            releases.append(opened.stored_at)
        self._released_at = max(releases, default=0.0)
        self.cause = opened.event.id if opened else None  # of the record's next version
        self.has_shrunk = False  # other than by the passing of time
        self.incidents = list(filter(None, map(self._still_counting, recorded.incidents)))

        faults = [e for e in view.state.problems if e.kind == "fault" and e.impact > Impact.NOTE]
        floor = max(recorded.counts_from or 0.0, self._released_at)
        onsets = [each.since for each in faults]
        is_new = onsets and max(onsets) > floor
        if is_new and (view.state.in_maintenance or reboot_under_way(view.state)):
            floor = max(onsets) + _RESTATED_S
        # Open faults that began before this time never count. It is kept while there is one.
        self.counts_from = floor if onsets and min(onsets) <= floor else None
        self._take_in([each for each in faults if each.since > floor and not each.in_outage])

    @property
    def may_be_excused(self) -> bool:
        """Whether the latest incident is so recent that the rest of the fleet may explain it."""
        settings = self._run.settings
        longest_s = max(outages.WINDOW_S, settings.breaker_window_s, settings.blame_window_s)
        return bool(self.incidents) and self._run.now <= self.incidents[-1].last + longest_s

    def settles_at(self) -> float:
        """Return when a job's other chips, or other nodes, have had time to show the same fault."""
        first = self.incidents[-1].faults[0]
        blame_s = self._run.settings.blame_window_s * bool(first.job)
        return first.since + max(blame_s, outages.POLLING_PERIOD_S * bool(first.shared))

    def _still_counting(self, incident: resets.NodeIncident) -> resets.NodeIncident | None:
        faults = tuple(
            each
            for each in incident.faults
            if each.since > self._released_at
            and not (self._is_excused(each) or self._is_replaced(each))
        )
        self.has_shrunk |= not faults
        if not faults or self._has_lapsed(faults[0].since):
            return None
        is_whole = len(faults) == len(incident.faults)
        return incident if is_whole else incident.model_copy(update={"faults": faults})

    def _has_lapsed(self, since: float) -> bool:
        return self._run.reached(since + self._run.settings.flag_window_s)

    def _is_replaced(self, fault: resets.IncidentFault) -> bool:
        chip = None if fault.device is None else self._view.chips.get(fault.device)
        return bool(chip and chip.die_id and fault.die_id and _die(chip.die_id) != fault.die_id)

    def _is_excused(self, fault: resets.IncidentFault) -> bool:
        """Whether a job is to blame for the fault, or something that many nodes share."""
        run = self._run
        if fault.device is not None and not fault.component and run.job_is_to_blame(fault):
            return True
        outage = run.fleet.outage(fault.shared) if fault.shared else None
        if outage and fault.since >= outage.payload.since:
            return True
        return fault.since >= self._storm_began()

    def _storm_began(self) -> float:
        """Return the start of the window in which the breaker has tripped, if it is tripped."""
        run, bus = self._run, catalog.bus
        if not (run.pause and run.pause.obstacle == "breaker"):
            return float("inf")
        tripped = run.fleet.get(bus.AUTOMATION_PAUSED, None, bus.BREAKER_PAUSE)
        trips = [tripped] if tripped else run.fleet.all(bus.PAUSE_PLANNED)
        return min((e.stored_at for e in trips), default=run.now) - run.settings.breaker_window_s

    def _take_in(self, problems: Iterable[Problem]) -> None:
        run, incidents = self._run, self.incidents
        rearmed = run.fleet.all(catalog.bus.BREAKER_REARMED)
        is_open = False
        for problem in sorted(problems, key=lambda each: (each.since, each.job is None)):
            fault = self._as_recorded(problem)
            if self._is_excused(fault) or self._is_replaced(fault) or self._has_lapsed(fault.since):
                continue
            latest = incidents[-1] if incidents else None
            if latest and fault.since < latest.faults[0].since - _RESTATED_S:
                continue  # it is left over from an earlier incident
            if latest and (is_open or latest.is_open or fault.since <= latest.last + QUIET_S):
                incidents[-1] = _with_fault(latest, fault)
            elif any(fault.since <= each.stored_at for each in rearmed):
                continue  # it is left over from the storm that tripped the breaker
            else:
                incidents.append(resets.NodeIncident(faults=(fault,), last=fault.since))
                self.cause = problem.event.id
            is_open |= problem.impact >= Impact.HOLD
        del incidents[:-MOST_INCIDENTS]
        if incidents and (newest := incidents[-1]).is_open != is_open:
            last = newest.last if is_open else max(newest.last, run.now)
            incidents[-1] = newest.model_copy(update={"is_open": is_open, "last": last})

    def _as_recorded(self, problem: Problem) -> resets.IncidentFault:
        chip = None if problem.device is None else self._view.chips.get(problem.device)
        die_id = problem.fault.die_id if problem.fault else chip.die_id if chip else None
        return resets.IncidentFault(
            code=problem.code,
            device=problem.device,
            component=problem.component,
            die_id=die_id and _die(die_id),
            job=problem.job if problem.job_can_cause else None,
            shared=problem.shared_cause,
            since=max(0.0, problem.since),
        )


def _die(die_id: str) -> str:
    return die_id[:100]


def _with_fault(incident: resets.NodeIncident, fault: resets.IncidentFault) -> resets.NodeIncident:
    """Add a fault, but change nothing for one that is only reported again."""
    faults, place = incident.faults, (fault.code, fault.device, fault.component)
    if len(faults) < _FAULTS_KEPT and all((e.code, e.device, e.component) != place for e in faults):
        faults = (*faults, fault)
    # Coarse steps spare the bus an event for each flap of a link.
    last = fault.since if fault.since > incident.last + QUIET_S / 10 else incident.last
    if faults is incident.faults and last == incident.last:
        return incident
    return incident.model_copy(update={"faults": faults, "last": last})

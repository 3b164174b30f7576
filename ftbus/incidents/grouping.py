"""Groups the events of the log into incidents. No I/O.

Two events are in one incident if one is the other's `cause`. The log may have gaps, so they are
also in one incident if they are about the same condition, the same occurrence of a fault code, or
the end of the same job attempt. The faults that an outage explains are in its incident.
An incident does not reach past the point where its job runs again, be it after a recovery.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ftbus.attempts import managers_attempt
from ftbus.events.catalog import (
    bus,
    node,
    npu,
    operators,
    outages,
    ranks,
    recovery,
    repairs,
    resets,
    scheduling,
    stragglers,
)
from ftbus.events.event import ConditionKey, Event, Severity
from ftbus.events.kinds import kind_of, payload_of
from ftbus.health import Impact, Problem, read_problem
from ftbus.health.outages import explained_by

# The first sign of an attempt, whichever scheduler started it.
STARTS = frozenset({
    scheduling.JOB_STARTED, scheduling.CONTAINERS_GRANTED, scheduling.CHIPS_ALLOCATED,
    ranks.RANK_BOUND,
})  # fmt: skip
# The signs that an attempt has stopped working.
_STOPS = frozenset({
    ranks.FTB_MPI_PROCS_ABORTED, ranks.FTB_MPI_PROCS_DEAD, ranks.FTB_MPI_PROCS_UNREACHABLE,
    ranks.FTB_MPI_PROCS_COMM_ERROR, ranks.FTB_MPI_PROCS_CKPTED, ranks.FTB_MPI_PROCS_CKPT_FAIL,
    ranks.RANKS_HUNG, scheduling.JOB_MOVING, scheduling.JOB_RESCHEDULED, scheduling.CONTAINERS_LOST,
})  # fmt: skip
# A healthy cluster publishes these too. One may end an incident, but it never links two events.
ROUTINE = STARTS | {
    npu.NPU_INVENTORY, npu.NPU_INJECT, resets.NODE_PARDONED, scheduling.JOB_SUBMITTED,
    npu.MACHINE_INJECT,
    scheduling.JOB_STOPPING, scheduling.CONTAINERS_REQUESTED, scheduling.CHIPS_FREED,
    scheduling.RANKS_ORDERED, scheduling.RANKS_REPORTED, ranks.RANK_LEFT,
    scheduling.ORDER_REMEMBERED, ranks.FTB_MPI_PROCS_RESTARTED, operators.FAULTS_SILENCED,
    operators.FAULT_PARDONED, operators.HOLDERS_LISTED, node.NODE_INJECT, stragglers.RANK_TIMED,
}  # fmt: skip
# These conditions stay open after the trouble is over.
_RECORDS = frozenset(
    {repairs.REPAIR_RECORDED, resets.RESET_RECORDED, resets.JOB_BLAMED, bus.BREAKER_REARMED}
)
_UNTROUBLING = ROUTINE | _RECORDS
# With these a daemon only tidies up, perhaps long after the incident.
BOOKKEEPING = frozenset({
    resets.RESET_RECORDED, repairs.REPAIR_RECORDED, scheduling.SCHEDULING_CLOSED,
    npu.NPU_FAULT_SUPERSEDED, node.NODE_FAULT_SUPERSEDED,
})  # fmt: skip
# These are frequent, and say nothing about an incident.
CHATTER = frozenset({
    scheduling.LOG_REQUESTED, scheduling.LOG_SENT, scheduling.JOB_HEARTBEAT,
    scheduling.QUEUES_CONFIGURED, ranks.STEP_OFFERED, ranks.STEP_AGREED, ranks.ROLL_ANSWERED,
    ranks.EVACUATION_ANSWERED, stragglers.RANK_TIMED,
})  # fmt: skip


@dataclass(frozen=True)
class Incident:
    """A group of related events, such as a fault with everything that was done about it."""

    events: list[Event]  # in the log's order

    @property
    def first(self) -> Event:
        return self.events[0]

    @cached_property
    def open(self) -> list[Event]:
        """The conditions that are still open and mean trouble. With none, the incident is over."""
        latest = {event.key: event for event in self.events if event.key}
        return [event for event in latest.values() if not event.closes and is_trouble(event)]

    @cached_property
    def by_job(self) -> dict[str | None, list[Event]]:
        found: dict[str | None, list[Event]] = {}
        for event in self.events:
            found.setdefault(event.job, []).append(event)
        return found

    @cached_property
    def last_step_at(self) -> float:
        """The time of its last event but for tidying up. If nothing is open, it ended then."""
        troubles = {event.key for event in self.events if event.key and is_trouble(event)}
        for event in reversed(self.events):
            closes_record = resets.RESET_CLOSED.matches(event) and event.key not in troubles
            if not (closes_record or kind_of(event) in BOOKKEEPING):
                return event.stored.timestamp()
        return self.first.stored.timestamp()

    @property
    def severity(self) -> Severity:
        return max(event.severity for event in self.events)

    @property
    def is_a_kill(self) -> bool:
        """Whether its ranks aborted only because someone killed the job, which is no trouble."""
        outcome = scheduling.JOB_FINISHED.read(self.events[-1])
        aborts = map(ranks.FTB_MPI_PROCS_ABORTED.matches, self.events[:-1])
        return outcome is not None and outcome.state == "killed" and all(aborts)


def faults_in(events: Iterable[Event]) -> list[Problem]:
    """Return the problems that have a fault code, unlike failed probes and isolations."""
    return [problem for problem in map(read_problem, events) if problem and problem.code]


def stops_attempt(event: Event) -> bool:
    """Whether the event ends its job's attempt, or shows that the attempt has ended."""
    if problem := read_problem(event):
        return problem.impact >= Impact.ABORT and problem.job is not None
    if start := recovery.JOB_RECOVERING.read(event):  # a swap that fails leaves the job running
        return start.why != "swap" and event.job is not None
    return kind_of(event) in _STOPS and event.job is not None


def is_trouble(event: Event) -> bool:
    """Whether the event makes its group an incident that someone may ask about."""
    if outcome := scheduling.JOB_FINISHED.read(event):
        return outcome.state == "failed"
    return not event.closes and kind_of(event) not in _UNTROUBLING


def devices_of(event: Event) -> set[int] | None:
    """Return the chips that an event names, or None if it is about its whole node."""
    about = read_problem(event) or payload_of(event)
    if (device := getattr(about, "device", None)) is not None:
        return {device}
    return set(getattr(about, "devices", None) or ()) or None


def find_incidents(events: Iterable[Event]) -> list[Incident]:
    """Put every event into exactly one group. Some groups hold nothing but routine events."""
    grouper, ordered = _EventGrouper(), sorted(events, key=lambda event: event.seq)
    for event in ordered:
        grouper.add(event)
    groups: dict[int, list[Event]] = {}
    for event in ordered:
        groups.setdefault(grouper.root(event.seq), []).append(event)
    return [Incident(group) for group in groups.values()]


class _EventGrouper:
    """A union-find over the seqs of events, which are added in the log's order.

    Each event has some topics: its id, its cause, its condition, its fault codes and the attempt
    that it stops. It joins the group of the latest event on each of them.
    """

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._latest: dict[Hashable, int] = {}  # the seq of the latest event, by topic
        self._routine_ids: set[str] = set()
        self._stopped: dict[str | None, Event] = {}  # what stopped each job, until it runs again
        self._started: set[tuple[str | None, str | None]] = set()  # jobs and attempts
        self._replaced: set[tuple[str | None, str]] = set()  # attempts that have had a next one
        self._shareable: dict[ConditionKey, Problem] = {}  # the open faults with a shared cause
        self._outages: dict[str, tuple[int, outages.Outage]] = {}  # by cause, with a seq
        self._outage_causes: dict[ConditionKey, str] = {}

    def root(self, seq: int) -> int:
        """Return the seq that stands for this event's whole group."""
        while (parent := self._parents[seq]) != seq:
            self._parents[seq] = self._parents[parent]
            seq = parent
        return seq

    def add(self, event: Event) -> None:
        self._parents[event.seq] = event.seq
        if kind_of(event) in ROUTINE:
            self._routine_ids.add(event.id)
            self._add_routine(event)
        else:
            for topic in self._topics_of(event):
                self._join(event, self._latest.get(topic))
                self._latest[topic] = event.seq
            self._end_topics(event)
            self._join_outage(event)

    def _join_outage(self, event: Event) -> None:
        """Join an outage with the faults that it explains, whichever comes first."""
        if (key := event.key) is None:
            return
        self._shareable.pop(key, None)
        faults: list[Problem] = []
        if outage := outages.OUTAGE_DETECTED.read(event):
            self._outages[outage.cause] = event.seq, outage
            self._outage_causes[key] = outage.cause
            faults += self._shareable.values()
        elif outages.OUTAGE_ENDED.matches(event):
            self._outages.pop(self._outage_causes.pop(key, ""), None)
        elif (fault := read_problem(event)) and fault.shared_cause:
            self._shareable[key], faults = fault, [fault]
        for fault in faults:
            seq, outage = self._outages.get(fault.shared_cause or "", (None, None))
            if explained_by(fault, outage).in_outage:
                self._join(fault.event, seq)

    def _join(self, event: Event, other: int | None) -> None:
        if other is not None:
            self._parents[self.root(event.seq)] = self.root(other)

    def _topics_of(self, event: Event) -> Iterator[Hashable]:
        yield "id", event.id
        if event.cause and event.cause not in self._routine_ids:
            yield "id", event.cause
        if event.key and kind_of(event) not in _RECORDS:
            yield event.key
        for device, code in _fault_codes(event):
            yield event.node, device, code
        if (problem := read_problem(event)) and problem.node_fault:
            yield event.node, problem.component, problem.code
        if isinstance(repair := payload_of(event), repairs.RepairRequest):
            yield from ((event.node, e.component or e.device, e.code) for e in repair.faults)
        if ranks.ROLL_CALLED.matches(event):  # several ranks may call at once, and one is answered
            yield "roll", event.job, event.attempt
        if stops_attempt(event):
            # A pod's replacement can start before the move of its predecessor is over.
            if (event.job, event.attempt) not in self._replaced:
                self._stopped[event.job] = event
            yield "attempt", event.job, event.attempt
        elif scheduling.JOB_FINISHED.matches(event):
            yield "attempt", event.job, event.attempt

    def _end_topics(self, event: Event) -> None:
        """Forget what the event ends, so that the next occurrence is an incident of its own."""
        if event.closes:
            self._latest.pop(event.key, None)
        if gone := npu.NPU_RECOVERED.read(event):
            self._latest.pop((event.node, gone.device, gone.code), None)
        if mended := node.NODE_RECOVERED.read(event):
            self._latest.pop((event.node, mended.component, mended.code), None)
        if ranks.ROLL_DISMISSED.matches(event) or ranks.RANKS_HUNG.matches(event):
            self._latest.pop(("roll", event.job, event.attempt), None)
        if scheduling.JOB_FINISHED.matches(event):
            self._stopped.pop(event.job, None)
        if recovery.RECOVERY_ABANDONED.matches(event) and event.job in self._stopped:
            self._stopped[event.job] = event  # so that the next start counts as one
        if recovery.JOB_RECOVERED.matches(event):  # the attempt goes on, and may fail again
            stop = self._stopped.pop(event.job, event)
            for attempt in (stop.attempt, event.attempt):
                self._latest.pop(("attempt", event.job, attempt), None)

    def _add_routine(self, event: Event) -> None:
        """Let a routine event join the incident that it ends, as a job's next start does."""
        self._join(event, self._latest.pop(event.key, None))  # such as the end of a wait
        attempt = (event.job, event.attempt)
        if ranks.FTB_MPI_PROCS_RESTARTED.matches(event):
            self._join(event, self._latest.pop(_restart_topic(event), None))
        if kind_of(event) not in STARTS:
            return
        stop = self._stopped.get(event.job)
        if stop and recovery.JOB_RECOVERING.matches(stop) and event.attempt == stop.attempt:
            return  # a standby takes a rank, and the job has yet to run again
        is_new = stop and event.attempt != stop.attempt and attempt not in self._started
        if stop and (is_new or event.attempt is None):
            self._join(event, self._stopped.pop(event.job).seq)
            self._latest[_restart_topic(event)] = self._latest["restart", event.job, ""] = event.seq
            # Otherwise every later run of ranks that know no attempt would pass for this one.
            self._latest.pop(("attempt", stop.job, None), None)
            if stop.attempt is not None:
                self._replaced.add((stop.job, stop.attempt))
        self._started.add(attempt)


def _restart_topic(event: Event) -> Hashable:
    return "restart", event.job, managers_attempt(event.attempt or "")


def _fault_codes(event: Event) -> list[tuple[int, str]]:
    """Return the chips and codes that the event reports, or asks a reset for."""
    if isinstance(payload := payload_of(event), resets.ResetRequest | resets.ResetOrder):
        return [(fault.device, fault.code) for fault in payload.faults]
    of_chips = (each for each in faults_in([event]) if not each.node_fault)
    return [(each.device, each.code) for each in of_chips if each.device is not None]

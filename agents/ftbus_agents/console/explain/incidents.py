"""Sorts events into incidents. No I/O.

Events belong together if one is the other's `cause`. Links end where a job runs again, and the log
may have gaps, so they also belong together if they are about one condition, one spell of a code on
a chip, or the end of one attempt.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ftbus import Event, Severity, catalog
from ftbus_agents.console.phrases import payload_of
from ftbus_agents.scheduler.core.evidence import managers_attempt

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling

# The first sign of an attempt, whichever scheduler started it.
STARTS = frozenset({"JOB_STARTED", "CONTAINERS_GRANTED", "CHIPS_ALLOCATED", "RANK_BOUND"})
STOPS = frozenset({
    "FTB_MPI_PROCS_ABORTED", "FTB_MPI_PROCS_DEAD", "FTB_MPI_PROCS_UNREACHABLE",
    "FTB_MPI_PROCS_COMM_ERROR", "FTB_MPI_PROCS_CKPTED", "FTB_MPI_PROCS_CKPT_FAIL", "RANKS_HUNG",
    "JOB_MOVING", "JOB_RESCHEDULED", "CONTAINERS_LOST",
})  # fmt: skip
# What a healthy cluster says too. It may end an incident, but nothing joins one through it.
ROUTINE = STARTS | {
    "NPU_INVENTORY", "NPU_INJECT", "NODE_PARDONED", "JOB_SUBMITTED", "JOB_STOPPING",
    "CONTAINERS_REQUESTED", "CHIPS_FREED", "RANKS_ORDERED", "RANKS_REPORTED", "RANK_LEFT",
    "FTB_MPI_PROCS_RESTARTED",
}  # fmt: skip
# These stay open after the trouble is over.
_RECORDS = frozenset({"RESET_RECORDED", "JOB_BLAMED", "BREAKER_REARMED"})


@dataclass(frozen=True)
class Incident:
    events: list[Event]  # in the log's order

    @property
    def first(self) -> Event:
        return self.events[0]

    @cached_property
    def open(self) -> list[Event]:
        latest = {event.key: event for event in self.events if event.key}
        return [
            event
            for event in latest.values()
            if not event.closes and name_of(event) not in ROUTINE | _RECORDS
        ]

    @property
    def severity(self) -> Severity:
        return max(event.severity for event in self.events)

    @property
    def is_a_kill(self) -> bool:
        """Ranks that abort because their job was killed are no incident."""
        outcome = scheduling.JOB_FINISHED.read(self.events[-1])
        aborts = (name_of(each) == "FTB_MPI_PROCS_ABORTED" for each in self.events[:-1])
        return outcome is not None and outcome.state == "killed" and all(aborts)


def name_of(event: Event) -> str:
    """The name of a built-in event, and nothing for a namesake in another space."""
    kind = catalog.KINDS.get(event.name.upper())
    return kind.name if kind and kind.matches(event) else ""


def stops_attempt(event: Event) -> bool:
    if fault := npu.NPU_FAULT.read(event):
        return event.job is not None and fault.level.aborts_job
    return event.job is not None and name_of(event) in STOPS


def is_trouble(event: Event) -> bool:
    if outcome := scheduling.JOB_FINISHED.read(event):
        return outcome.state == "failed"
    return not event.closes and name_of(event) not in ROUTINE | _RECORDS


def find_incidents(events: Iterable[Event]) -> list[Incident]:
    """Every event is in one group. A group with no trouble in it is only routine."""
    linker, ordered = _Linker(), sorted(events, key=lambda event: event.seq)
    for event in ordered:
        linker.add(event)
    groups: dict[int, list[Event]] = {}
    for event in ordered:
        groups.setdefault(linker.root(event.seq), []).append(event)
    return [Incident(group) for group in groups.values()]


class _Linker:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._threads: dict[Hashable, int] = {}  # the last event about each thing
        self._routine: set[str] = set()
        self._stopped: dict[str | None, Event] = {}  # by job, until it runs again
        self._started: set[tuple[str | None, str | None]] = set()  # attempts
        self._followed: set[tuple[str | None, str]] = set()  # those that have had a next one

    def root(self, seq: int) -> int:
        while (parent := self._parents[seq]) != seq:
            self._parents[seq] = self._parents[parent]
            seq = parent
        return seq

    def add(self, event: Event) -> None:
        self._parents[event.seq] = event.seq
        if name_of(event) in ROUTINE:
            self._routine.add(event.id)
            self._add_routine(event)
        else:
            for thread in self._threads_of(event):
                self._join(event, self._threads.get(thread))
                self._threads[thread] = event.seq
            self._end_threads(event)

    def _join(self, event: Event, other: int | None) -> None:
        if other is not None:
            self._parents[self.root(event.seq)] = self.root(other)

    def _threads_of(self, event: Event) -> Iterator[Hashable]:
        yield "id", event.id
        if event.cause and event.cause not in self._routine:
            yield "id", event.cause
        if event.key and name_of(event) not in _RECORDS:
            yield event.key
        for device, code in _codes(event):
            yield event.node, device, code
        if stops_attempt(event):
            # A pod's replacement can start before the move of its predecessor is over.
            if (event.job, event.attempt) not in self._followed:
                self._stopped[event.job] = event
            yield "attempt", event.job, event.attempt
        elif name_of(event) == "JOB_FINISHED":
            yield "attempt", event.job, event.attempt

    def _end_threads(self, event: Event) -> None:
        if event.closes:
            self._threads.pop(event.key, None)
        if recovery := npu.NPU_RECOVERED.read(event):
            self._threads.pop((event.node, recovery.device, recovery.code), None)
        if name_of(event) == "JOB_FINISHED":
            self._stopped.pop(event.job, None)

    def _add_routine(self, event: Event) -> None:
        self._join(event, self._threads.pop(event.key, None))  # such as the end of a wait
        attempt = (event.job, event.attempt)
        if name_of(event) == "FTB_MPI_PROCS_RESTARTED":
            self._join(event, self._threads.pop(_restart(event), None))
        if name_of(event) not in STARTS:
            return
        stop = self._stopped.get(event.job)
        is_new = stop and event.attempt != stop.attempt and attempt not in self._started
        if stop and (is_new or event.attempt is None):
            self._join(event, self._stopped.pop(event.job).seq)
            self._threads[_restart(event)] = self._threads["restart", event.job, ""] = event.seq
            # Or every later run of ranks that know no attempt would pass for this one.
            self._threads.pop(("attempt", stop.job, None), None)
            if stop.attempt is not None:
                self._followed.add((stop.job, stop.attempt))
        self._started.add(attempt)


def _restart(event: Event) -> Hashable:
    return "restart", event.job, managers_attempt(event.attempt or "")


def _codes(event: Event) -> list[tuple[int, str]]:
    match payload := payload_of(event):
        case npu.Fault():
            return [(payload.device, payload.code)]
        case resets.ResetRequest() | resets.ResetOrder():
            return [(fault.device, fault.code) for fault in payload.faults]
    return []


def devices_of(event: Event) -> set[int] | None:
    """The chips of its node that an event names. None: it names none, so it is about all."""
    payload = payload_of(event)
    if (device := getattr(payload, "device", None)) is not None:
        return {device}
    return set(getattr(payload, "devices", None) or ()) or None

"""Finds why an attempt cannot stay where it is: a fault, a dead node, or a reset to come."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ftbus import Event, catalog
from ftbus.health import Impact, Problem
from ftbus.launches import is_unscheduled
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.core.history import AttemptRecord, managers_attempt
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

# A peer can notice that a node is gone a little before its agent's last heartbeat is due.
_WITNESS_SLACK_S = 30.0
_FEWEST_SILENT = 3
_RETURN_S = 120.0


class MoveReason(NamedTuple):
    """One reason to move an attempt off one node, and the event behind it."""

    why: Literal["fault", "unreachable", "evacuation"]
    node: str
    reason: str
    cause: Event


class PartitionDetector:
    """Suspects that the head node is cut off, when most agents are silent.

    The cluster manager then takes healthy nodes for dead too, so its word does not confirm that a
    node is gone. The same holds just afterwards, while the nodes come back one by one.
    """

    def __init__(self) -> None:
        self._ends = -math.inf

    def is_suspected(self, run: SchedulerPass) -> bool:
        hosts = run.cluster.hosts
        silent = sum(each.event.node in hosts for each in run.fleet.all(catalog.bus.CLIENT_LOST))
        if silent >= _FEWEST_SILENT and 2 * silent > len(run.fleet.nodes.keys() & hosts.keys()):
            self._ends = math.inf
            return True
        self._ends = min(self._ends, run.now + _RETURN_S)
        return not run.reached(self._ends)


class MoveReasons:
    """The open conditions that can make a job move, gathered once for a pass."""

    def __init__(self, run: SchedulerPass, *, partitioned: bool) -> None:
        self._run = run
        self._partitioned = partitioned
        self._faults = [each for each in run.fleet.problems if each.impact is Impact.ABORT]
        self._lost = run.fleet.all(catalog.bus.CLIENT_LOST)
        requests = run.fleet.all(catalog.resets.RESET_REQUESTED)
        wanted = (each for each in requests if each.payload.evacuate and _still_stands(run, each))
        self._requests = [] if run.fleet.paused else list(wanted)
        self._nodes = {each.event.node for each in self._faults}
        self._nodes |= {each.event.node for each in self._lost}
        self._nodes |= {each.event.node for each in self._requests}
        self._jobs = {each.job for each in self._faults}

    def may_concern(self, job: ManagedJob) -> bool:
        """Rule out, cheaply, the jobs that are nowhere near any trouble."""
        return job.name in self._jobs or not self._nodes.isdisjoint(job.seats)

    def of(self, job: ManagedJob, record: AttemptRecord) -> list[MoveReason]:
        """List the job's reasons to move, the gravest first."""
        return [*self._hits(job, record), *self._losses(job, record), *self._evacuations(job)]

    def _hits(self, job: ManagedJob, record: AttemptRecord) -> Iterator[MoveReason]:
        # A manager may have forgotten where a failed job ran.
        hits = {
            node: hit
            for node, hit in record.faults.items()
            if (node in job.seats or not job.seats) and not _hits_namesake(hit, job)
        }
        restored_at = self._run.settings.restored_at or 0.0
        for fault in self._faults:
            # A fault from a backup may have cleared before this job came. If it has not, its
            # agent reports it again, with the job's name.
            if fault.event.stored.timestamp() < restored_at and not _names_attempt(
                fault.event, job
            ):
                continue
            if fault.event.node and _hits_attempt(fault, job):
                hits.setdefault(fault.event.node, fault)
        for node, hit in hits.items():
            yield MoveReason("fault", node, f"{hit.code} on {hit.chip} of {node}", hit.event)

    def _losses(self, job: ManagedJob, record: AttemptRecord) -> Iterator[MoveReason]:
        """A silent agent proves nothing about its node, so a move takes a second witness."""
        for lost in self._lost:
            node = lost.event.node
            if node is None or node not in job.seats:
                continue
            silent_since = lost.stored_at - lost.payload.silent_s
            host, report = self._run.cluster.hosts.get(node), record.witness
            if host and host.down and not self._partitioned:
                witness = "the cluster manager cannot reach it"
            elif report and report.stored.timestamp() >= silent_since - _WITNESS_SLACK_S:
                witness = f"a rank reported {report.name}"
            elif job.faltering and job.state == "running":
                witness = "other ranks have failed"
            else:
                continue
            yield MoveReason("unreachable", node, f"{node} is silent, and {witness}", lost.event)

    def _evacuations(self, job: ManagedJob) -> Iterator[MoveReason]:
        for request in self._requests:
            node = request.event.node
            if node and job.may_use(node, request.payload.devices):
                yield MoveReason(
                    "evacuation", node, f"chips of {node} are to be reset", request.event
                )


def _still_stands(run: SchedulerPass, request: OpenCondition[catalog.resets.ResetRequest]) -> bool:
    """Rule out a request from a backup, unless the node's agent still has one of its faults."""
    if request.stored_at >= (run.settings.restored_at or 0.0):
        return True
    node = run.fleet.node(request.event.node or "")
    faults = {(each.device, each.code) for each in node.problems}
    return not node.lost and any((at.device, at.code) in faults for at in request.payload.faults)


def _hits_attempt(problem: Problem, job: ManagedJob) -> bool:
    """Whether the problem is on one of the attempt's chips, or names the attempt."""
    fault, device = problem.event, problem.device
    seats = job.seats.get(fault.node or "")
    if seats and job.state == "running" and any(seat.device == device for seat in seats):
        return True
    if problem.job != job.name or (seats is None and job.seats) or _hits_namesake(problem, job):
        return False
    if fault.attempt is None:  # from a rank table, which speaks of whichever attempt is running
        return job.state == "running" and seats is not None
    return _names_attempt(fault, job)


def _names_attempt(fault: Event, job: ManagedJob) -> bool:
    attempt = managers_attempt(fault.attempt or "")
    return (fault.job, attempt) == (job.name, managers_attempt(job.attempt))


def _hits_namesake(problem: Problem, job: ManagedJob) -> bool:
    """Whether the problem hit ranks that only share the job's name, on a chip that is not its."""
    seats = job.seats.get(problem.event.node or "")
    if not (seats and problem.device is not None and is_unscheduled(problem.event)):
        return False
    return all(seat.device != problem.device for seat in seats)

"""Finds why an attempt cannot stay where it is: a fault, a dead node, or a drain."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ftbus import Event, catalog
from ftbus.health import Impact, Problem
from ftbus.launches import is_unscheduled
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.core.drains import Drains, evacuates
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

    def __init__(self, run: SchedulerPass, drains: Drains, *, partitioned: bool) -> None:
        self._run = run
        self._partitioned = partitioned
        # The problems that abort jobs, by their node and by the job that they name.
        self._on_node: dict[str, list[Problem]] = {}
        self._naming: dict[str | None, list[Problem]] = {}
        for each in run.fleet.problems:
            if each.impact is Impact.ABORT and each.event.node:
                self._on_node.setdefault(each.event.node, []).append(each)
                self._naming.setdefault(each.job, []).append(each)
        self._lost = run.fleet.all(catalog.bus.CLIENT_LOST)
        self._drains = {
            node: due
            for node, holds in drains.items()
            if (due := [each for each in holds if evacuates(run, node, each)])
        }
        self._nodes = {*self._on_node, *self._drains, *(each.event.node for each in self._lost)}

    def may_concern(self, job: ManagedJob) -> bool:
        """Rule out, cheaply, the jobs that are nowhere near any trouble."""
        return job.name in self._naming or not self._nodes.isdisjoint(job.nodes)

    def of(self, job: ManagedJob, record: AttemptRecord) -> list[MoveReason]:
        """List the job's reasons to move, the gravest first."""
        return [*self._hits(job, record), *self._losses(job, record), *self._evacuations(job)]

    def _hits(self, job: ManagedJob, record: AttemptRecord) -> Iterator[MoveReason]:
        hits = {
            node: hit
            for node, hit in record.faults.items()
            if _may_be_on(hit, job) and not _hits_namesake(hit, job)
            if hit.since >= record.recovered_from
        }
        restored_at = self._run.settings.restored_at or 0.0
        near = (each for node in job.nodes for each in self._on_node.get(node, ()))
        for fault in sorted((*near, *self._naming.get(job.name, ())), key=lambda f: f.event.seq):
            # A fault from a backup may have cleared before this job came. If it has not, its
            # agent reports it again, with the job's name.
            if fault.event.stored.timestamp() < restored_at and not _names_attempt(
                fault.event, job
            ):
                continue
            if (
                fault.event.node
                and fault.since >= record.recovered_from
                and _hits_attempt(fault, job)
            ):
                hits.setdefault(fault.event.node, fault)
        for node, hit in hits.items():
            yield MoveReason("fault", node, hit.located_code, hit.event)

    def _losses(self, job: ManagedJob, record: AttemptRecord) -> Iterator[MoveReason]:
        """A silent agent proves nothing about its node, so a move takes a second witness."""
        for lost in self._lost:
            node = lost.event.node
            if node is None or node not in job.seats:
                continue
            silent_since = lost.stored_at - lost.payload.silent_s
            if silent_since < record.recovered_from:
                continue  # the job has run on without that node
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
        for node in sorted(self._drains.keys() & job.nodes):
            for hold in self._drains[node]:
                if hold.drain and job.may_use(node, hold.devices):
                    yield MoveReason("evacuation", node, hold.drain.reason, hold.cause)


def _hits_attempt(problem: Problem, job: ManagedJob) -> bool:
    """Whether the problem is on the attempt's chip or on its whole node, or names the attempt."""
    fault, node = problem.event, problem.event.node or ""
    if job.state == "running":
        if problem.is_of_whole_node and job.is_on(node):
            return True
        if any(seat.device == problem.device for seat in job.seats.get(node, ())):
            return True
    if problem.job != job.name or not _may_be_on(problem, job) or _hits_namesake(problem, job):
        return False
    if fault.attempt is None:  # from a rank table, which speaks of whichever attempt is running
        return job.state == "running" and node in job.seats
    return _names_attempt(fault, job)


def _may_be_on(problem: Problem, job: ManagedJob) -> bool:
    """Whether the attempt is within the problem's reach, as far as its manager knows."""
    node = problem.event.node or ""
    if node in job.seats or (problem.is_of_whole_node and node in job.chipless):
        return True
    return not (job.seats or job.chipless)  # a manager may have forgotten where a failed job ran


def _names_attempt(fault: Event, job: ManagedJob) -> bool:
    attempt = managers_attempt(fault.attempt or "")
    return (fault.job, attempt) == (job.name, managers_attempt(job.attempt))


def _hits_namesake(problem: Problem, job: ManagedJob) -> bool:
    """Whether the problem hit ranks that only share the job's name, on a chip that is not its."""
    seats = job.seats.get(problem.event.node or "")
    if not (seats and problem.device is not None and is_unscheduled(problem.event)):
        return False
    return all(seat.device != problem.device for seat in seats)

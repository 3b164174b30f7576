"""Finds why an attempt cannot stay where it is: a fault, a dead node, or a drain."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ftbus import Event, catalog
from ftbus.attempts import managers_attempt
from ftbus.health import Impact, Problem
from ftbus.launches import is_unscheduled
from ftbus_agents.fleet.indexes import set_member
from ftbus_agents.fleet.state import names_of
from ftbus_agents.scheduler.core.cluster import Attempt, ManagedJob
from ftbus_agents.scheduler.core.drains import Drains, evacuates
from ftbus_agents.scheduler.core.history import AttemptRecord
from ftbus_agents.scheduler.core.reconcile import SchedulerPass
from ftbus_agents.scheduler.core.scope import PassScope

# A peer can notice that a node is gone a little before its agent's last heartbeat is due.
_WITNESS_SLACK_S = 30.0
_FEWEST_SILENT = 3
_LOST = names_of(catalog.bus.CLIENT_LOST)
_RETURN_S = 120.0
_SWAP_END_S = 120.0  # a job that fails later than this after a swap was given up had run on


class MoveReason(NamedTuple):
    """One reason to move an attempt off one node, and the event behind it."""

    why: Literal["fault", "unreachable", "evacuation"]
    node: str
    reason: str
    cause: Event
    devices: tuple[int, ...] | None = None  # those that an evacuation empties; None: the node


class PartitionDetector:
    """Suspects that the head node is cut off, when most agents are silent.

    The cluster manager then takes healthy nodes for dead too, so its word does not confirm that a
    node is gone. The same holds just afterwards, while the nodes come back one by one.
    """

    def __init__(self) -> None:
        self._ends = -math.inf
        self._silent: set[str] = set()

    def is_suspected(self, run: SchedulerPass, scope: PassScope) -> bool:
        hosts = run.cluster.hosts
        for name in scope.nodes if self._silent or run.fleet.has_any(_LOST) else ():
            set_member(self._silent, name, name in hosts and _is_lost(run, name))
        silent = len(self._silent)
        if silent >= _FEWEST_SILENT and 2 * silent > len(hosts) - len(scope.agentless):
            self._ends = math.inf
            return True
        self._ends = min(self._ends, run.now + _RETURN_S)
        return not run.reached(self._ends)


def _is_lost(run: SchedulerPass, name: str) -> bool:
    node = run.fleet.nodes.get(name)
    return node is not None and not node.is_untroubled and node.lost


class Threats:
    """Keeps the open conditions that can make a job move, and finds the attempts near them."""

    def __init__(self) -> None:
        # The problems that abort jobs: by node, and by the job that they name and then by node.
        self.on_node: dict[str, list[Problem]] = {}
        self.naming: dict[str, dict[str, list[Problem]]] = {}
        # Nodes with jobs, and with a drain or a silent agent. Time alone can give those a reason.
        self.pressed: set[str] = set()
        self.with_reasons: set[Attempt] = set()  # as found by the last pass

    def update(self, run: SchedulerPass, scope: PassScope, drains: Drains) -> set[Attempt]:
        """Take in the changed nodes, and return the attempts that may have a reason to move."""
        near, self.with_reasons = self.with_reasons, set()
        for name in scope.nodes:
            known = self.on_node.pop(name, None)
            for job in {each.job for each in known if each.job} if known else ():
                del self.naming[job][name]
                if not self.naming[job]:
                    del self.naming[job]
            for each in run.fleet.node(name).problems:
                if each.impact is Impact.ABORT:
                    self.on_node.setdefault(name, []).append(each)
                    near.update(scope.attempts_on(name))
                    if each.job:
                        self.naming.setdefault(each.job, {}).setdefault(name, []).append(each)
                        near.update(scope.attempts_of(each.job))
            is_pressed = scope.attempts_on(name) and (name in drains or _is_lost(run, name))
            set_member(self.pressed, name, is_pressed)
        for name in self.pressed:
            near.update(scope.attempts_on(name))
        for key in scope.attempts:
            if key[0] in self.naming:
                near.add(key)
        return near


class MoveReasons:
    """Works out, during one pass, why an attempt must move."""

    def __init__(
        self, run: SchedulerPass, threats: Threats, drains: Drains, *, partitioned: bool
    ) -> None:
        self._run = run
        self._threats = threats
        self._drains = drains
        self._partitioned = partitioned

    def of(self, job: ManagedJob, record: AttemptRecord) -> list[MoveReason]:
        """List the job's reasons to move, the gravest first."""
        found = list(self._hits(job, record))
        if self._threats.pressed:
            found += [*self._losses(job, record), *self._evacuations(job)]
        if found:
            self._threats.with_reasons.add(job.key)
        return found

    def _pressed_nodes(self, job: ManagedJob) -> list[str]:
        return sorted(self._threats.pressed.intersection(job.nodes))

    def _hits(self, job: ManagedJob, record: AttemptRecord) -> Iterator[MoveReason]:
        hits = {
            node: hit
            for node, hit in record.faults.items()
            # A recovery may fail after the job has left the node.
            if (record.recovery_ends or _may_be_on(hit, job)) and not _hits_namesake(hit, job)
            if hit.since >= record.recovered_from
        }
        restored_at = self._run.settings.restored_at or 0.0
        on_node = self._threats.on_node
        near = [each for node in job.nodes if node in on_node for each in on_node[node]]
        named = [e for node in self._threats.naming.get(job.name, {}).values() for e in node]
        for fault in sorted((*near, *named), key=lambda f: f.event.seq):
            # A fault from a backup may have cleared before this job came. If it has not, its
            # agent reports it again, with the job's name.
            if fault.event.stored.timestamp() < restored_at and not _names_attempt(
                fault.event, job
            ):
                continue
            if (
                fault.event.node
                and fault.event.node not in hits
                and fault.since >= record.recovered_from
                and _hits_attempt(fault, job)
            ):
                hits[fault.event.node] = fault
        for node, hit in hits.items():
            yield MoveReason("fault", node, hit.located_code, hit.event)
        # Otherwise a healthy job would pay for the scheduler's own request with a retry.
        recent = self._run.now < (record.recovery_ends or 0.0) + _SWAP_END_S
        if job.state == "failed" and (swap := record.swap) and swap.node and recent:
            yield MoveReason("fault", swap.node, "its ranks could not move to standbys", swap)

    def _losses(self, job: ManagedJob, record: AttemptRecord) -> Iterator[MoveReason]:
        """A silent agent proves nothing about its node, so a move takes a second witness."""
        nodes = map(self._run.fleet.node, self._pressed_nodes(job))
        losses = (each for node in nodes for each in node.all(catalog.bus.CLIENT_LOST))
        for lost in sorted(losses, key=lambda each: each.event.seq):
            node = lost.event.node
            if node is None or node not in job.seats:
                continue
            if job.are_standbys([seat.rank for seat in job.seats[node]]):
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
        for node in self._pressed_nodes(job):
            for hold in self._drains.get(node, ()):
                if (
                    hold.drain
                    and job.may_use(node, hold.devices)
                    and evacuates(self._run, node, hold)
                ):
                    reason = hold.drain.reason
                    yield MoveReason("evacuation", node, reason, hold.cause, hold.devices)


def _hits_attempt(problem: Problem, job: ManagedJob) -> bool:
    """Whether the problem is on the attempt's chip or on its whole node, or names the attempt."""
    fault, node = problem.event, problem.event.node or ""
    if job.size:
        seats = job.seats.get(node, ())
        under = [each.rank for each in seats if problem.device in (None, each.device)]
        if job.are_standbys(under or fault.ranks):
            return False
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

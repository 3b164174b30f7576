"""Holds back the move of a job that recovers by itself, under `ftbus run --recover`.

Such a job says so in each RANK_BOUND, which is in the log before any fault that names its ranks. So
the scheduler never has to see JOB_RECOVERING in time. If the recovery fails, the ranks end and
leave, and the job is moved for the same reasons as any other.
"""

from collections.abc import Iterator

from ftbus import catalog
from ftbus.attempts import managers_attempt
from ftbus.health import read_problem
from ftbus_agents.fleet.state import OpenCondition, names_of
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.core.history import AttemptRecord
from ftbus_agents.scheduler.core.reasons import MoveReason
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

_BEGIN_S = 30.0  # for a job to begin its recovery
_BOUND = names_of(catalog.ranks.RANK_BOUND)

OpenBinding = OpenCondition[catalog.ranks.Binding]
Bindings = list[OpenBinding]


def audible_ranks(run: SchedulerPass, job: ManagedJob) -> Iterator[OpenBinding]:
    """Yield the attempt's bindings on the nodes that can still be heard.

    A job has thousands, and every pass asks while it ends. So none of them is unpacked.
    """
    if not run.fleet.has_any(_BOUND):
        return
    attempt = managers_attempt(job.attempt)
    for node in map(run.fleet.nodes.get, job.nodes):
        for bound in () if node is None or node.lost else node.all(catalog.ranks.RANK_BOUND):
            header = bound.header
            if header.job == job.name and managers_attempt(header.attempt or attempt) == attempt:
                yield bound


def is_standby(bound: OpenBinding) -> bool:
    return bound.peek().recovers == "standby"


def recovering_ranks(run: SchedulerPass, job: ManagedJob) -> Bindings:
    running = audible_ranks(run, job) if job.state == "running" else ()
    return [each for each in running if each.peek().recovers]


def still_due(
    run: SchedulerPass, reasons: list[MoveReason], record: AttemptRecord, bound: Bindings
) -> list[MoveReason]:
    """Return those of a recovering job's reasons to move that it has had its time for."""
    deadline = record.recovery_ends or 0.0
    if not run.reached(deadline + run.settings.abort_s):
        return []
    due = []
    for reason in reasons:
        asked_at = record.told_of.get(reason.cause.id, reason.cause.stored.timestamp())
        if reason.why == "evacuation" or asked_at < deadline:
            due.append(reason)
        elif not run.reached(asked_at + _BEGIN_S):
            return []  # and no evacuation must come between the fault and its recovery
        elif reason.why == "unreachable" or _has_rank_on(reason, bound):
            due.append(reason)
        else:  # it has hit a standby, or a chip that the job left before this scheduler began
            record.recovered_from = max(record.recovered_from, asked_at + 1)
    return due


def _has_rank_on(reason: MoveReason, bound: Bindings) -> bool:
    problem = read_problem(reason.cause)
    device = problem.device if problem else None
    working = (each for each in bound if not is_standby(each))
    here = (each.payload.devices for each in working if each.header.node == reason.node)
    return any(device is None or device in devices or not devices for devices in here)

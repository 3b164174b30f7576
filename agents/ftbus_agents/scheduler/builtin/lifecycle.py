"""Decides how attempts and jobs end: in success, in a retry, in failure, or by expiry."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from ftbus import Draft, Event, catalog
from ftbus.exits import EVACUATED, HARDWARE_FAULT
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.failures import judge_failure
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable, OrderedRanks, SubmittedJob
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.history import LONGEST_RECOVERY_S, AttemptHistory
from ftbus_agents.scheduler.core.moves import moving_draft
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

ENDING_S = 60.0  # ranks that are told to stop are waited for this long
EXPIRY_S = 600.0  # for a silent client, and for a grant that is never activated

# The statuses that spend no retry: those of `ftbus run`, and a rank lost with its node.
_NOT_THE_JOBS_FAULT: Mapping[int, tuple[Literal["fault", "evacuation", "unreachable"], str]] = {
    HARDWARE_FAULT: ("fault", "a hardware fault ended it"),
    EVACUATED: ("evacuation", "it was evacuated"),
    scheduling.LOST_STATUS: ("unreachable", "its node lost it"),
}
# With no fault on record, such a status may be the command's own doing. So the job gets only this
# many free restarts, and waits before each for this multiple of the settings' `backoff_s`.
_BACKOFF = (0, 0, 1, 2, 4)
_LONG_RUN_S = 3600.0  # ranks that are lost after this long were not lost for the last time's cause


def next_record(gang: Gang, kind: catalog.Kind[Any], payload: catalog.Payload) -> Draft:
    """Draft the gang's next step. It replaces the last step, and keeps that one's cause."""
    last = gang.record.event if gang.record else None
    return kind.draft(
        payload,
        job=gang.job.name,
        attempt=gang.attempt,
        owner=last.owner if last else None,
        condition=gang.condition,
        cause=last.cause if last else gang.request.id,
        expect=last or "absent",
    )


def stop_draft(submitted: Event, outcome: scheduling.Outcome) -> Draft:
    """Draft the JOB_STOPPING that fixes a job's outcome. The broker accepts only the first."""
    return scheduling.JOB_STOPPING.draft(
        outcome,
        job=submitted.job,
        condition=names.STOP.name(submitted.job),
        cause=submitted.id,
        expect="absent",
    )


def fail_draft(job: SubmittedJob, reason: str) -> Draft:
    outcome = scheduling.Outcome(state="failed", reason=reason)
    return stop_draft(job.submitted, outcome)


def is_evacuating(run: SchedulerPass, gang: Gang) -> bool:
    """Whether the gang is being evacuated. Its ranks then have until the deadline to leave."""
    orders = (each.event for each in run.fleet.all(scheduling.JOB_EVACUATE))
    return any((order.job, order.attempt) == gang.key for order in orders)


def is_recovering(run: SchedulerPass, gang: Gang) -> bool:
    """Whether the gang's wrappers are in a recovery, which may yet replace a rank that is gone."""
    opened = run.fleet.all(catalog.recovery.JOB_RECOVERING) if gang.recovers else ()
    return any(
        not run.reached(min(each.payload.deadline, each.stored_at + LONGEST_RECOVERY_S))
        for each in opened
        if (each.event.job, each.event.attempt) == gang.key
        if not run.fleet.node(each.event.node or "").lost  # a dead coordinator closes nothing
    )


def is_forgotten(run: SchedulerPass, node: str) -> bool:
    """Whether the node's inventory is gone from the bus, as after `ftbus node forget`."""
    return run.fleet.node(node).outline is None


def as_managed_job(gang: Gang) -> cluster.ManagedJob | None:
    """Describe a granted gang to the scheduler's core, or return None if it has succeeded."""
    assert gang.record is not None
    faltering = gang.ranks.failure is not None
    over = not gang.job.has_client and len(gang.ranks.statuses) == gang.granted.count
    if roster := gang.ranks.roster:
        over = over and not gang.ranks.outstanding.nodes  # a standby may be taking a rank
    if over and not faltering:
        return None
    state: Literal["failed", "running"] = "failed" if over else "running"
    granted, seats = gang.record.event, gang.held.seats
    if roster:
        seats, size = roster.seats(gang.held, gang.ranks.exits), gang.need.count
        return cluster.ManagedJob(
            *gang.key, state, seats, granted.owner, faltering, cause=granted.id, size=size
        )
    if gang.ranks.statuses and not gang.job.has_client:
        # Nothing that happens to a node can hurt ranks that have all succeeded there.
        nodes, status_of = gang.held.nodes, gang.ranks.statuses.get
        seats = {at: seats[at] for at in seats if any(status_of(rank) != 0 for rank in nodes[at])}
    return cluster.ManagedJob(*gang.key, state, seats, granted.owner, faltering, cause=granted.id)


def requeue_draft(run: SchedulerPass, gang: Gang, moving: Event, move: scheduling.Move) -> Draft:
    """End the attempt and queue the next. A client is only told, and asks again for itself."""
    if gang.job.has_client:
        draft = next_record(gang, scheduling.CONTAINERS_LOST, catalog.Note(reason=move.reason))
        return replace(draft, cause=moving.id)
    restarts = 0 if move.why == "failure" else move.restarts or gang.restarts
    delay_s = _BACKOFF[min(restarts, len(_BACKOFF)) - 1] * run.settings.backoff_s
    backs_off = bool(move.restarts and delay_s)
    backoff = f"it ended {restarts} times with no fault on record, and waits {delay_s:g} s"
    wait = scheduling.Wait(
        reason=backoff if backs_off else "its last attempt is ending",
        failures=gang.failures + (move.why == "failure"),
        restarts=restarts or None,
        not_before=run.now + delay_s if backs_off else None,
        last_end=move.reason,
    )
    attempt = gang.job.attempt_name(names.attempt_number(gang.attempt) + 1)
    draft = next_record(gang, scheduling.JOB_WAITING, wait)
    return replace(draft, attempt=attempt, cause=moving.id)


def is_backing_off(run: SchedulerPass, gang: Gang) -> bool:
    wait = gang.record and gang.record.payload
    return isinstance(wait, scheduling.Wait) and not run.reached(wait.not_before or 0)


def _count_restart(gang: Gang, failure: Event, status: int) -> int:
    """Return the job's count of restarts that no fault explains, with the one that is now due."""
    assert gang.record is not None
    ran_s = failure.stored.timestamp() - gang.record.stored_at
    return 1 if status == scheduling.LOST_STATUS and ran_s > _LONG_RUN_S else gang.restarts + 1


def check_attempt(
    run: SchedulerPass, gang: Gang, managed: cluster.ManagedJob | None, history: AttemptHistory
) -> None:
    """Act on the success, failure or lost node of an attempt that the core is not moving."""
    assert gang.record is not None
    unordered = () if gang.all_ordered else gang.held.nodes  # forgetting a node closes its order
    if is_recovering(run, gang):
        return
    if managed is None or _has_only_standbys_left(run, gang):
        outcome = scheduling.Outcome(state="succeeded", status=0)
        run.publish(stop_draft(gang.job.submitted, outcome))
    elif gone := [node for node in unordered if is_forgotten(run, node)]:
        # By forgetting a silent node, an operator confirms that it is gone.
        move = scheduling.Move(reason=f"{gone[0]} was forgotten", why="unreachable")
        run.publish(moving_draft(managed, move, gang.record.event))
    elif not gang.job.has_client:
        _handle_failure(run, gang, managed, history)


def _has_only_standbys_left(run: SchedulerPass, gang: Gang) -> bool:
    """Whether every rank has succeeded, and the standbys have had their moment to leave.

    A rank that is replaced exits with 0 too, and its node may say so before the standby's does.
    """
    statuses = gang.ranks.statuses
    if not gang.recovers or len(statuses) < gang.need.count or any(statuses.values()):
        return False
    latest = max(report.stored_at for report in gang.ranks.reports.values())
    return run.reached(latest + run.settings.abort_s)


def _handle_failure(
    run: SchedulerPass, gang: Gang, managed: cluster.ManagedJob, history: AttemptHistory
) -> None:
    """Requeue or fail the job once a rank has failed. Only its own failures spend a retry.

    This first waits for every rank to end, up to ENDING_S, because ranks often fail before it is
    known that a peer's node has died.
    """
    failure = gang.ranks.failure
    if failure is None or is_evacuating(run, gang):
        return
    if managed.state != "failed" and not run.reached(failure.stored.timestamp() + ENDING_S):
        return
    failed = {rank: status for rank, status in gang.ranks.statuses.items() if status}
    rank, status = min(failed.items(), key=lambda each: each[1] not in _NOT_THE_JOBS_FAULT)
    if blameless := _NOT_THE_JOBS_FAULT.get(status):
        why, words = blameless
        if (restarts := _count_restart(gang, failure, status)) <= len(_BACKOFF):
            move = scheduling.Move(reason=f"rank {rank}: {words}", why=why, restarts=restarts)
            run.publish(moving_draft(managed, move, failure))
            return
        reason = f"rank {rank} exited with status {status}"
        reason += f", after {len(_BACKOFF)} restarts with no fault on record"
    else:
        reason, rank, status = judge_failure(gang.ranks, history.of(managed))
    if gang.failures < gang.job.spec.retries:
        run.publish(moving_draft(managed, scheduling.Move(reason=reason, why="failure"), failure))
    else:
        outcome = scheduling.Outcome(state="failed", reason=reason, status=status, rank=rank)
        run.publish(stop_draft(gang.job.submitted, outcome))


def expire_client(run: SchedulerPass, job: SubmittedJob, since: float) -> None:
    """Fail a job whose client is silent, and take back the grants that it never activated.

    Time counts only from `since`, when this scheduler began, so an outage of the bus expires
    nothing.
    """

    def is_stale(event: Event) -> bool:
        return run.reached(max(since, event.stored.timestamp()) + EXPIRY_S)

    if is_stale(job.heartbeat.event if job.heartbeat else job.submitted):
        run.publish(fail_draft(job, "its client is gone"))
    for gang in job.gangs:
        if gang.record and gang.grant and not gang.active and is_stale(gang.record.event):
            note = catalog.Note(reason="the grant was not activated in time")
            run.publish(next_record(gang, scheduling.CONTAINERS_LOST, note))


def has_stragglers(run: SchedulerPass, table: JobTable, job: SubmittedJob) -> bool:
    """Whether ranks of the job's earlier attempts are still worth waiting for.

    They are not if their node is lost, or if they have outlived ENDING_S. Their chips stay taken
    either way. But even a lost node is waited for if the attempt may have succeeded. Orphans of
    the job's name keep it from starting, as they may be doing the same work, but not from ending.
    """
    for (name, attempt), ranks in table.ending.items():
        if name == job.name and awaits_verdict(job, attempt, ranks):
            return True
        for node, order in ranks.orders.items() if name == job.name else ():
            runs_on = order.payload.orphan and not order.payload.end
            if run.fleet.nodes[node].lost or (runs_on and job.stop):
                continue
            if not order.payload.stop or not run.reached(order.stored_at + ENDING_S):
                return True
    return False


def awaits_verdict(job: SubmittedJob, attempt: str, ranks: OrderedRanks) -> bool:
    """Whether the job waits to run again, though the attempt that was moved may have succeeded.

    A fault can come just as the ranks finish, and be heard of before their exit statuses.
    """
    waiting = not (job.stop or job.started or job.has_client)
    if not (waiting and ranks.may_succeed and names.is_attempt_of(job.seq, attempt)):
        return False
    if any(order.payload.orphan for order in ranks.orders.values()):
        return False
    return ranks.has_succeeded or bool(ranks.outstanding.nodes)


def accept_late_successes(run: SchedulerPass, table: JobTable) -> None:
    """End each job as succeeded whose moved attempt turns out to have finished by itself."""
    for (name, attempt), ranks in table.ending.items():
        job = table.jobs.get(name)
        if job and awaits_verdict(job, attempt, ranks) and ranks.has_succeeded:
            reason = f"attempt {attempt} had finished before it was moved"
            outcome = scheduling.Outcome(state="succeeded", reason=reason, status=0)
            run.publish(stop_draft(job.submitted, outcome))


def last_attempt_is_ending(run: SchedulerPass, table: JobTable, job: SubmittedJob) -> bool:
    moving = (each.event.job for each in run.fleet.all(scheduling.JOB_MOVING))
    return not job.has_client and (job.name in moving or has_stragglers(run, table, job))


def finish(run: SchedulerPass, table: JobTable, job: SubmittedJob) -> None:
    """Close a stopping job's submission with JOB_FINISHED, once its ranks have ended."""
    assert job.stop is not None
    if not has_stragglers(run, table, job):
        run.publish(finished_draft(job, job.stop.payload))


def finished_draft(job: SubmittedJob, outcome: scheduling.Outcome) -> Draft:
    last = job.record.event if job.record else job.submitted
    draft = scheduling.JOB_FINISHED.closing(job.submitted, outcome, cause=last.id)
    severity = "error" if outcome.state == "failed" else "info"
    return replace(draft, attempt=last.attempt, owner=last.owner, severity=severity)

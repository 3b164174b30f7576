"""Says which running attempts have a silent node. This is only a report, so it needs no --act.

Silence alone moves no job, so nothing else on the bus would connect the two.
"""

from ftbus import catalog
from ftbus_agents.fleet.indexes import attempt_of
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling


def report_unknown_states(run: SchedulerPass) -> None:
    """Keep one JOB_STATE_UNKNOWN open for each silent node of each attempt that stays put."""
    silent = {each.event.node: each.event for each in run.fleet.all(catalog.bus.CLIENT_LOST)}
    moving = set(map(attempt_of, run.fleet.all(scheduling.JOB_MOVING)))
    wanted = [
        scheduling.JOB_STATE_UNKNOWN.draft(
            catalog.Note(reason=f"the agent of {node} is silent, so its ranks may have ended"),
            node=node,
            job=job.name,
            attempt=job.attempt,
            owner=job.owner,
            condition=f"unknown/{job.name}/{job.attempt}",
            cause=silent[node].id,
        )
        for job in (run.cluster.jobs if silent else ())
        if job.state == "running" and job.key not in moving
        for node in job.seats
        if node in silent
    ]
    run.keep_open(run.fleet.all(scheduling.JOB_STATE_UNKNOWN), wanted, scheduling.SCHEDULING_CLOSED)

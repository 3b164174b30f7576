"""Builds the reports on jobs, containers, queues and nodes for `ftbus job` and `Client`."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from ftbus import catalog
from ftbus.hostlist import compress
from ftbus_agents.fleet.availability import RESTRICTED_NODES
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.accounting import ONE_QUEUE, QueueAccounting
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable, JobTableReader, SubmittedJob
from ftbus_agents.scheduler.builtin.lifecycle import awaits_verdict
from ftbus_agents.scheduler.builtin.nodes import NodeTracker
from ftbus_agents.scheduler.builtin.spares import Cover

scheduling = catalog.scheduling
Resources = scheduling.Resources


@dataclass(frozen=True, slots=True)
class Container:
    """One rank's share of a node."""

    job: str
    attempt: str  # the same for all containers of one grant
    rank: int
    node: str
    devices: tuple[int, ...]
    resources: Resources
    state: Literal["granted", "active", "ended", "lost"]
    status: int | None = None  # how its command ended
    reason: str = ""  # why it was lost


@dataclass(frozen=True, slots=True)
class JobReport:
    """A job's state, as `ftbus job list` shows it."""

    name: str
    state: Literal["waiting", "running", "unknown", "stopping", "succeeded", "failed", "killed"]
    user: str
    queue: str
    partition: str
    priority: int
    submitted: datetime
    attempt: str | None = None
    ranks: int = 0
    nodes: tuple[str, ...] = ()
    reason: str = ""
    last_end: str | None = None  # why the last attempt ended, while the job waits for the next
    # Of a job that recovers: the standbys that it has, and how many more its spares call for.
    standbys: int | None = None
    standbys_missing: int | None = None


@dataclass(frozen=True, slots=True)
class QueueReport:
    """A queue's limits and usage in one partition, or with `user` that user's part of them."""

    queue: str
    partition: str
    user: str | None
    stopped: bool
    guarantee: Resources
    ceiling: Resources
    used: Resources
    pending: Resources
    reserved: Resources
    coordinator: Resources
    coordinator_limit: Resources


@dataclass(frozen=True, slots=True)
class NodeReport:
    """A node's state and resources, with the reasons for which its chips are held."""

    name: str
    state: Literal["ready", "unhealthy", "lost"]  # unhealthy: some or all of its chips are held
    labels: dict[str, str]
    healthy: Resources
    free: Resources
    containers: int
    reasons: tuple[str, ...]


def configured_queues(fleet: Fleet) -> dict[str, scheduling.Queue] | None:
    """Return the queues in force, or None if no built-in scheduler has run on this bus."""
    found = fleet.get(scheduling.QUEUES_CONFIGURED, None, names.QUEUES)
    return found.payload.queues if found else None


def job_reports(fleet: Fleet) -> list[JobReport]:
    table = JobTableReader().read(fleet)
    return [
        _with_silence(_with_standbys(job_report(job), job, fleet), job, table, fleet)
        for job in table.jobs.values()
    ]


def _with_standbys(report: JobReport, job: SubmittedJob, fleet: Fleet) -> JobReport:
    if report.state != "running" or job.has_client or not job.gangs[0].recovers:
        return report
    cover = Cover(fleet, job.gangs[0], job.gangs[0].held)
    return replace(report, standbys=cover.standbys, standbys_missing=cover.missing)


def _with_silence(report: JobReport, job: SubmittedJob, table: JobTable, fleet: Fleet) -> JobReport:
    """Name the job's silent nodes. If no other node has a rank left, its state is unknown."""
    nodes = {
        node
        for gang in job.gangs
        for node, numbers in gang.ranks.outstanding.nodes.items()
        if any(gang.ranks.rank_of(each) is not None for each in numbers)
    }
    for (name, attempt), ranks in table.ending.items():
        if name == job.name and awaits_verdict(job, attempt, ranks):
            nodes |= ranks.outstanding.nodes.keys()
    silent = [at for at in nodes if fleet.node(at).lost or not fleet.node(at).outline]
    if not silent:
        return report
    is_unknown = report.state == "running" and len(silent) == len(nodes) and not job.has_client
    silence = f"the agent of {compress(sorted(silent))} is silent, so its ranks may have ended"
    reason = "; ".join(filter(None, [report.reason, silence]))
    return replace(report, state="unknown" if is_unknown else report.state, reason=reason)


def job_report(job: SubmittedJob) -> JobReport:
    reason = "no scheduler has seen it yet"
    if last := job.stop or job.record:
        match last.payload:
            case scheduling.Grant():
                reason = last.payload.why_here
            case scheduling.Outcome() | scheduling.Wait():
                reason = last.payload.reason or ""
            case _:
                reason = ""
    return JobReport(
        job.name,
        "stopping" if job.stop else "running" if job.started else "waiting",
        job.user,
        job.spec.queue,
        job.spec.partition,
        job.spec.priority,
        datetime.fromtimestamp(job.origin.time, UTC),
        job.record.event.attempt if job.record and not job.has_client else None,
        job.spec.need.count if job.spec.need else sum(gang.held.count for gang in job.gangs),
        tuple(dict.fromkeys(node for gang in job.gangs for node in gang.held.nodes)),
        reason,
        next((gang.last_end for gang in job.gangs), None),
    )


def container_reports(fleet: Fleet, name: str) -> list[Container]:
    job = JobTableReader().read(fleet).jobs.get(name)
    return [each for gang in job.gangs for each in containers_of(gang)] if job else []


def containers_of(gang: Gang) -> list[Container]:
    """List the gang's containers. A standby's has its number for a rank, until it takes one."""
    statuses, roster = gang.ranks.exits, gang.ranks.roster
    layout = gang.held.without(roster.replaced) if roster else gang.granted.without(gang.released)
    state: Literal["active", "granted"] = "active" if gang.active else "granted"
    return [
        Container(
            gang.job.name,
            gang.attempt,
            roster.known_as(rank) if roster else rank,
            node,
            devices,
            gang.need.each,
            "ended" if rank in statuses else state,
            statuses.get(rank),
        )
        for node, ranks in layout.nodes.items()
        for rank, devices in ranks.items()
    ]


def queue_reports(fleet: Fleet) -> list[QueueReport]:
    table, queues = JobTableReader().read(fleet), configured_queues(fleet) or ONE_QUEUE
    tracker = NodeTracker(Selector())
    tracker.snapshot(fleet, table)
    capacity = tracker.capacity
    accounting = QueueAccounting(queues, capacity, table)
    partitions = list(capacity) or [scheduling.DEFAULT]
    rows = {(at, queue, "") for at in partitions for queue in queues}
    rows |= {(at, queue, user or "") for at, queue, user in accounting.rows if queue}
    return [_queue_report(accounting, at, queue, user or None) for at, queue, user in sorted(rows)]


def _queue_report(
    accounting: QueueAccounting, partition: str, queue: str, user: str | None
) -> QueueReport:
    usage, settings = accounting.usage(partition, queue, user), accounting.queues.get(queue)
    used = usage.used, usage.pending, usage.reserved, usage.coordinator
    coordinator_limit = accounting.coordinator_limit(partition, queue, user)
    amounts = *accounting.limits(partition, queue), *used, coordinator_limit
    stopped = settings is None or settings.stopped
    return QueueReport(queue, partition, user, stopped, *(each.payload() for each in amounts))


def node_reports(fleet: Fleet) -> list[NodeReport]:
    table = JobTableReader().read(fleet)
    usable = NodeTracker(Selector()).snapshot(fleet, table)
    reasons = {
        name: {hold.condition: hold.reason for hold in each.holds}.values()
        for name, each in RESTRICTED_NODES.of(fleet).items()
        if each.holds
    }
    counts: Counter[str] = Counter()
    for gang in table.live.values():
        for node, ranks in gang.held.nodes.items():
            counts[node] += len(ranks)
    return [
        NodeReport(
            name,
            "lost" if node.lost else "unhealthy" if name in reasons else "ready",
            dict(node.labels),
            (usable[name].capacity if name in usable else Amount()).payload(),
            (usable[name].spare if name in usable else Amount()).payload(),
            counts[name],
            tuple(reasons.get(name, ())),
        )
        for name, node in sorted(fleet.nodes.items())
        if node.inventory
    ]

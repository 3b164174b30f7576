"""The jobs, as their open conditions tell them.

| condition               | held open by                                       | written by |
|-------------------------|----------------------------------------------------|------------|
| `job/NAME`              | JOB_SUBMITTED                                      | the user   |
| `attempt/NAME`          | JOB_WAITING or JOB_STARTED                         | us         |
| `stop/NAME`             | JOB_STOPPING                                       | either     |
| `request/NAME/ATTEMPT`  | CONTAINERS_REQUESTED                               | a client   |
| `grant/NAME/ATTEMPT`    | JOB_WAITING, CONTAINERS_GRANTED or CONTAINERS_LOST | us         |
| `order/NAME/ATTEMPT`    | RANKS_ORDERED, on each node                        | us         |
| `ranks/NAME/ATTEMPT`    | RANKS_REPORTED, on each node                       | its agent  |

Each step of a job replaces one condition, so no crash can leave half of it done. An attempt is
`SEQ-N`: the place of the submission in the log, which no later job shares, and a count.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ftbus import ConditionKey, Event, catalog
from ftbus_agents.fleet.indexes import AttemptIndex
from ftbus_agents.fleet.state import Fleet, OpenCondition
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.layout import Layout, unfold
from ftbus_agents.scheduler.core.cluster import Attempt

scheduling = catalog.scheduling

_RECORDS: tuple[catalog.Kind[Any], ...] = (
    scheduling.JOB_WAITING,
    scheduling.JOB_STARTED,
    scheduling.JOB_STOPPING,
    scheduling.JOB_HEARTBEAT,
    scheduling.CONTAINERS_REQUESTED,
    scheduling.CONTAINERS_GRANTED,
    scheduling.CONTAINERS_LOST,
)
_READ = (*_RECORDS, scheduling.JOB_SUBMITTED, scheduling.RANKS_ORDERED, scheduling.RANKS_REPORTED)
_NOWHERE = Layout({})


def attempt_name(submitted: Event, number: int) -> str:
    return f"{submitted.seq}-{number}"


def attempt_number(attempt: str) -> int:
    return int(attempt.partition("-")[2])


@dataclass(frozen=True)
class Running:
    """The orders for one attempt, and the agents' reports, by node."""

    orders: dict[str, OpenCondition[scheduling.RankOrder]] = field(default_factory=dict)
    reports: dict[str, OpenCondition[scheduling.RankReport]] = field(default_factory=dict)

    @cached_property
    def statuses(self) -> dict[int, int]:
        """Of the ranks that have ended."""
        return {
            rank: status
            for report in self.reports.values()
            for rank, status in report.payload.statuses.items()
            if status is not None
        }

    @cached_property
    def failure(self) -> Event | None:
        """The oldest open report in which a rank has failed."""
        failed = (each for each in self.reports.values() if any(each.payload.statuses.values()))
        return next((each.event for each in failed), None)

    @cached_property
    def unended(self) -> Layout:
        """The ranks that run, or that may yet start."""
        ordered = Layout({node: order.payload.devices for node, order in self.orders.items()})
        return ordered.without(self.statuses)


_UNORDERED = Running()


@dataclass(slots=True)
class Gang:
    """Ranks that are placed together: an attempt of a submitted job, or a client's request."""

    job: "Job"
    attempt: str
    condition: str
    asked: Event
    need: scheduling.Need
    priority: int
    launch: scheduling.Launch | None
    record: OpenCondition[Any] | None  # what holds `condition` open
    running: Running
    active: bool = True
    released: tuple[int, ...] = ()
    granted: Layout = _NOWHERE
    held: Layout = _NOWHERE  # less those that are released and gone

    @property
    def key(self) -> Attempt:
        return self.job.name, self.attempt

    @property
    def grant(self) -> scheduling.Grant | None:
        payload = self.record and self.record.payload
        return payload if isinstance(payload, scheduling.Grant) else None

    @property
    def waits(self) -> bool:
        return self.record is None or isinstance(self.record.payload, scheduling.Wait)

    @property
    def failures(self) -> int:
        return getattr(self.record and self.record.payload, "failures", 0)

    @property
    def demand(self) -> Amount:
        return Amount.of(self.need.each, self.need.count)


@dataclass(slots=True)
class Job:
    name: str
    submitted: Event
    spec: scheduling.Submission
    record: OpenCondition[Any] | None = None  # of `attempt/NAME`
    stop: OpenCondition[scheduling.Outcome] | None = None
    heartbeat: Event | None = None
    gangs: list[Gang] = field(default_factory=list)

    @property
    def user(self) -> str:
        return self.submitted.user or ""

    @property
    def has_client(self) -> bool:
        return self.spec.need is None or self.spec.launch is None

    @property
    def started(self) -> bool:
        return self.record is not None and scheduling.JOB_STARTED.matches(self.record.event)


@dataclass(frozen=True)
class Books:
    """They serve for as many rounds as no job changes, and so do their summaries."""

    jobs: dict[str, Job]  # in the order of submission
    live: dict[Attempt, Gang]  # granted, and not being stopped
    bygone: dict[Attempt, Running]  # attempts that are over, but still have orders
    leftovers: list[Event]  # records of jobs that have finished

    @cached_property
    def waiting(self) -> list[Gang]:
        return [gang for gang in _gangs(self.jobs.values()) if gang.waits]

    @cached_property
    def unsteady(self) -> dict[Attempt, Gang]:
        """The live gangs, less those whose ranks are all ordered and simply run."""
        return {
            key: gang
            for key, gang in self.live.items()
            if gang.running.statuses
            or gang.released
            or len(gang.running.orders) != len(gang.granted.nodes)
        }


def _gangs(jobs: Iterable[Job]) -> Iterator[Gang]:
    return (gang for job in jobs if not job.stop for gang in job.gangs)


class Bookkeeper:
    """Reads the books. What it remembers only saves time."""

    def __init__(self) -> None:
        self._layouts: dict[str, Layout] = {}
        self._orders = AttemptIndex(scheduling.RANKS_ORDERED)
        self._reports = AttemptIndex(scheduling.RANKS_REPORTED)
        self._running: dict[Attempt, Running] = {}
        self._last: tuple[object, Books] | None = None  # with what they were read from

    def read(self, fleet: Fleet) -> Books:
        sources = [*map(fleet.all, _READ)]
        if self._last is None or self._last[0] != sources:
            self._last = sources, self._read(fleet)
        return self._last[1]

    def _read(self, fleet: Fleet) -> Books:
        records = {each.event.key: each for kind in _RECORDS for each in fleet.all(kind)}
        running = self._read_orders(fleet)
        jobs = {
            name: Job(name, each.event, each.payload)
            for each in fleet.all(scheduling.JOB_SUBMITTED)
            if (name := each.event.job) and each.event.condition == f"job/{name}"
        }
        for job in jobs.values():
            _read_job(job, records, running)
        for request in fleet.all(scheduling.CONTAINERS_REQUESTED):
            if (owner := jobs.get(request.event.job or "")) and owner.has_client:
                _read_request(owner, request, records, running)
        self._lay_out([gang for job in jobs.values() for gang in job.gangs])
        live = {gang.key: gang for gang in _gangs(jobs.values()) if gang.grant}
        bygone = {key: each for key, each in running.items() if key not in live}
        return Books(jobs, live, bygone, [each.event for each in records.values()])

    def _read_orders(self, fleet: Fleet) -> dict[Attempt, Running]:
        for key in sorted(self._orders.update(fleet) | self._reports.update(fleet)):
            if orders := self._orders.attempts.get(key):
                reports = self._reports.attempts.get(key, {})
                answers = {node: report for node, report in reports.items() if node in orders}
                self._running[key] = Running(dict(orders), answers)
            else:
                self._running.pop(key, None)
        return self._running

    def _lay_out(self, gangs: list[Gang]) -> None:
        known, self._layouts = self._layouts, {}
        for gang in gangs:
            if gang.record and (grant := gang.grant):
                id = gang.record.event.id
                gang.granted = self._layouts[id] = known.get(id) or unfold(grant.placement)
                gang.held = gang.granted
                if gang.released:
                    busy = {rank for ranks in gang.running.unended.nodes.values() for rank in ranks}
                    gang.held = gang.granted.without(set(gang.released) - busy)


Records = dict[ConditionKey | None, OpenCondition[Any]]


def _take(records: Records, job: Job, condition: str) -> OpenCondition[Any] | None:
    """A record of an earlier job of the same name stays behind, to be closed."""
    key = ConditionKey(scheduling.JOB_SUBMITTED.space, None, condition)
    if (record := records.get(key)) is None:
        return None
    seq, _, number = (record.event.attempt or "").partition("-")
    ours = seq == str(job.submitted.seq) and number.isdecimal()
    whole_job = record.event.attempt is None and record.event.cause == job.submitted.id
    return records.pop(key) if ours or whole_job else None


def _read_job(job: Job, records: Records, running: dict[Attempt, Running]) -> None:
    condition = f"attempt/{job.name}"
    job.record = _take(records, job, condition)
    job.stop = _take(records, job, f"stop/{job.name}")
    if heartbeat := _take(records, job, f"heartbeat/{job.name}"):
        job.heartbeat = heartbeat.event
    spec = job.spec
    if spec.need and spec.launch:
        attempt = (job.record and job.record.event.attempt) or attempt_name(job.submitted, 1)
        ranks = running.get((job.name, attempt)) or _UNORDERED
        job.gangs.append(
            Gang(
                job, attempt, condition, job.submitted, spec.need, spec.priority, spec.launch,
                job.record, ranks,
            )
        )  # fmt: skip


def _read_request(
    job: Job,
    request: OpenCondition[scheduling.ContainerRequest],
    records: Records,
    running: dict[Attempt, Running],
) -> None:
    attempt, asked = request.event.attempt, request.payload
    if attempt is None or _take(records, job, f"request/{job.name}/{attempt}") is not request:
        return
    condition = f"grant/{job.name}/{attempt}"
    job.gangs.append(
        Gang(
            job, attempt, condition, request.event, asked.need, asked.priority, asked.launch,
            _take(records, job, condition), running.get((job.name, attempt)) or _UNORDERED,
            asked.active, asked.released,
        )
    )  # fmt: skip

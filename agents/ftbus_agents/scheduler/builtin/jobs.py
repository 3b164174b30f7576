"""Reads the open conditions, which `names.py` lists, into a table of jobs and their gangs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ftbus import ConditionKey, Event, catalog
from ftbus_agents.fleet.indexes import AttemptIndex
from ftbus_agents.fleet.state import AnyCondition, Fleet, OpenCondition
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.layout import Layout, decode_placement
from ftbus_agents.scheduler.builtin.roster import Roster
from ftbus_agents.scheduler.core.cluster import Attempt

scheduling = catalog.scheduling

_RECORD_KINDS: tuple[catalog.Kind[Any], ...] = (
    scheduling.JOB_WAITING,
    scheduling.JOB_STARTED,
    scheduling.JOB_STOPPING,
    scheduling.JOB_HEARTBEAT,
    scheduling.CONTAINERS_REQUESTED,
    scheduling.CONTAINERS_GRANTED,
    scheduling.CONTAINERS_LOST,
)
_RANK_KINDS = (scheduling.RANKS_ORDERED, scheduling.RANKS_REPORTED)
_SOURCES = {kind.name for kind in (scheduling.JOB_SUBMITTED, *_RECORD_KINDS, *_RANK_KINDS)}
_NOT_PLACED = Layout({})


@dataclass(frozen=True)
class OrderedRanks:
    """One attempt's RANKS_ORDERED, and the RANKS_REPORTED that answer them, by node.

    Orders and reports know each process by the number that it was started with. That is its rank,
    except in a job that recovers, where a standby may have taken the rank since.
    """

    orders: dict[str, OpenCondition[scheduling.RankOrder]] = field(default_factory=dict)
    reports: dict[str, OpenCondition[scheduling.RankReport]] = field(default_factory=dict)

    @cached_property
    def exits(self) -> dict[int, int]:
        """The exit statuses of the processes that have ended, by their numbers."""
        return {
            number: status
            for report in self.reports.values()
            for number, status in report.payload.statuses.items()
            if status is not None
        }

    @cached_property
    def roster(self) -> Roster | None:
        """Which process has which rank, if the attempt recovers."""
        first = next(iter(self.orders.values()), None)
        if first is None or not first.payload.launch.recover:
            return None
        orders = {node: each.payload for node, each in self.orders.items()}
        return Roster(orders, {node: each.payload for node, each in self.reports.items()})

    def rank_of(self, number: int) -> int | None:
        """Return a process's rank. A standby has none, nor has a process that was replaced."""
        return self.roster.rank_of(number) if self.roster else number

    def _ranks_of(self, numbers: Iterable[int]) -> set[int]:
        return {rank for rank in map(self.rank_of, numbers) if rank is not None}

    @cached_property
    def statuses(self) -> dict[int, int]:
        """The exit statuses of the ranks that have ended, by rank."""
        return self.roster.statuses(self.exits) if self.roster else self.exits

    @cached_property
    def failure(self) -> Event | None:
        """The oldest open report in which a rank has failed."""
        for report in self.reports.values():
            if self._ranks_of(at for at, status in report.payload.statuses.items() if status):
                return report.event
        # A rank may also have been lost with the order of a node that was forgotten.
        lost = any(self.statuses.values())
        return next(iter(self.orders.values())).event if lost else None

    @cached_property
    def finished(self) -> set[int]:
        """The ranks that exited with 0 by themselves, unlike those that do so when stopped."""
        return self._ranks_of(at for each in self.reports.values() for at in each.payload.finished)

    @property
    def has_succeeded(self) -> bool:
        return any(len(self.finished) == each.payload.world_size for each in self.orders.values())

    @cached_property
    def may_succeed(self) -> bool:
        """Whether some ranks have finished, and nothing that is known speaks against the others."""
        stopped = self._ranks_of(
            rank
            for node, report in self.reports.items()
            if report.event.cause == self.orders[node].event.id
            for rank in self.orders[node].payload.stop
        )
        return bool(self.finished) and self.finished >= {*self.statuses, *stopped}

    @cached_property
    def lacks_copy(self) -> bool:
        """Whether a released scheduler gave any of the orders, which then have no `JobCopy`."""
        return any(each.payload.log is None for each in self.orders.values())

    @cached_property
    def outstanding(self) -> Layout:
        """The processes that run, or that may yet start."""
        ordered = Layout({node: order.payload.devices for node, order in self.orders.items()})
        return ordered.without(self.exits)


_NO_RANKS = OrderedRanks()


@dataclass(slots=True)
class Gang:
    """Ranks that are placed all together or not at all, and how far they have got.

    A job from `ftbus job submit` has one gang, its current attempt. A client's job has a gang for
    each request for containers.
    """

    job: "SubmittedJob"
    attempt: str
    condition: str
    request: Event  # the JOB_SUBMITTED or the CONTAINERS_REQUESTED
    need: scheduling.Need
    priority: int
    launch: scheduling.Launch | None
    record: AnyCondition | None  # the scheduler's last step, which holds `condition` open
    active: bool = True  # False until a client activates its grant
    released: tuple[int, ...] = ()  # the ranks that a client has given back
    client_holds: scheduling.Grant | None = None  # by its own word, after a restore
    ranks: OrderedRanks = _NO_RANKS
    granted: Layout = _NOT_PLACED
    # `granted`, less the ranks that are released and have ended. If the job recovers, it also has
    # the standbys, and lacks the processes that were replaced and have ended.
    held: Layout = _NOT_PLACED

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
        """The number of retries that the job has spent."""
        payload = self.record and self.record.payload
        return payload.failures if isinstance(payload, scheduling.Grant | scheduling.Wait) else 0

    @property
    def restarts(self) -> int:
        """The number of restarts that spent no retry, though no fault was on record."""
        payload = self.record and self.record.payload
        counted = isinstance(payload, scheduling.Grant | scheduling.Wait) and payload.restarts
        return counted or 0

    @property
    def last_end(self) -> str | None:
        """Why the attempt before this waiting one ended."""
        payload = self.record and self.record.payload
        return payload.last_end if isinstance(payload, scheduling.Wait) else None

    @property
    def recovers(self) -> bool:
        return bool(self.launch and self.launch.recover) and not self.job.has_client

    @property
    def all_ordered(self) -> bool:
        """Whether every node that the gang needs has an open order."""
        if self.recovers:
            return self.held.nodes.keys() <= self.ranks.orders.keys()
        return len(self.ranks.orders) == len(self.granted.nodes)

    @property
    def demand(self) -> Amount:
        return Amount.of(self.need.each, self.need.count)


@dataclass(slots=True)
class SubmittedJob:
    """A job that has not finished, with the open conditions that belong to it."""

    name: str
    submitted: Event
    spec: scheduling.Submission
    log_id: str | None = None  # of the log for which its next attempts are named
    record: AnyCondition | None = None  # the scheduler's last step, in `attempt/NAME`
    stop: OpenCondition[scheduling.Outcome] | None = None
    heartbeat: AnyCondition | None = None
    gangs: list[Gang] = field(default_factory=list)

    @property
    def origin(self) -> scheduling.Origin:
        return scheduling.origin_of(self.submitted, self.spec)

    @property
    def seq(self) -> int:
        """The place of the job's first submission, with which its attempts' names begin."""
        return (self.spec.origin or self.submitted).seq

    @property
    def user(self) -> str:
        return self.origin.user if self.spec.origin else self.submitted.user or ""

    @property
    def owner(self) -> str | None:
        """The Unix user that the job runs as, or None while it may yet be any."""
        return (self.record and self.record.event.owner) or self.submitted.owner

    def attempt_name(self, number: int) -> str:
        return names.attempt_name(self.seq, number, self.log_id)

    @property
    def has_client(self) -> bool:
        """Whether a `Client` asks for containers as it goes, in place of a fixed command."""
        return self.spec.need is None or self.spec.launch is None

    @property
    def started(self) -> bool:
        return self.record is not None and scheduling.JOB_STARTED.matches(self.record.event)


@dataclass(frozen=True)
class JobTable:
    """All unfinished jobs. One table, with its cached lists, serves until a job changes."""

    jobs: dict[str, SubmittedJob]  # in the order of submission
    live: dict[Attempt, Gang]  # granted, and not being stopped
    ending: dict[Attempt, OrderedRanks]  # attempts that are over, but still have open orders
    orphans: list[Event]  # records whose job or request is over, to be closed

    @cached_property
    def waiting(self) -> list[Gang]:
        return [gang for gang in _gangs_not_stopping(self.jobs.values()) if gang.waits]

    @cached_property
    def not_just_running(self) -> list[SubmittedJob]:
        """The jobs that may have to be finished, rejected, expired or given resources."""
        return [
            job for job in self.jobs.values() if job.stop or job.has_client or job.gangs[0].waits
        ]

    @cached_property
    def recovering(self) -> list[Gang]:
        return [gang for gang in self.live.values() if gang.recovers]

    @cached_property
    def in_transition(self) -> dict[Attempt, Gang]:
        """The live gangs that may need action: those that do more than simply run."""
        return {
            key: gang
            for key, gang in self.live.items()
            if gang.ranks.statuses
            or gang.released
            or not gang.all_ordered
            or (gang.job.log_id is not None and gang.ranks.lacks_copy)
        }


def _gangs_not_stopping(jobs: Iterable[SubmittedJob]) -> Iterator[Gang]:
    return (gang for job in jobs if not job.stop for gang in job.gangs)


class JobTableReader:
    """Builds the `JobTable` from the fleet.

    It keeps the last table and each attempt's orders, and takes over the jobs that have not
    changed. That only saves time: a new reader gives the same table.
    """

    def __init__(self, log_id: str | None = None) -> None:
        self._log_id = log_id
        self._orders = AttemptIndex(scheduling.RANKS_ORDERED)
        self._reports = AttemptIndex(scheduling.RANKS_REPORTED)
        self._ranks: dict[Attempt, OrderedRanks] = {}
        self._table = JobTable({}, {}, {}, [])
        self._record_keys: dict[str, ConditionKey | None] = {}  # of the jobs that may be taken over

    def read(self, fleet: Fleet) -> JobTable:
        changes = (each for change in fleet.changes(self, _SOURCES) for each in change if each)
        if headers := [each.header for each in changes if each.kind in _SOURCES]:
            # A record belongs to the job in its condition's name, whichever job the event names.
            changed = {each.job for each in headers}
            changed |= {each.condition.partition("/")[2] for each in headers if each.condition}
            last, self._table = self._table, self._read(fleet, changed)
            for name, job in last.jobs.items():
                if self._table.jobs.get(name) is not job:
                    job.gangs = []  # a cycle, which `fleet/garbage.py` may hide from collection
        return self._table

    def _read(self, fleet: Fleet, changed: set[str | None]) -> JobTable:
        records = {each.event.key: each for kind in _RECORD_KINDS for each in fleet.all(kind)}
        self._read_orders(fleet)
        jobs: dict[str, SubmittedJob] = {}
        anew, keys, self._record_keys = [], self._record_keys, {}
        for each in fleet.all(scheduling.JOB_SUBMITTED):
            name = each.event.job or ""
            job = self._table.jobs.get(name)
            if job and name not in changed and job.submitted is each.event and name in keys:
                jobs[name], self._record_keys[name] = job, keys[name]
                del records[keys[name]]
            elif name and each.event.condition == names.JOB.name(name):
                job = jobs[name] = SubmittedJob(name, each.event, each.payload, self._log_id)
                anew.append(job)
                before = len(records)
                _read_job(job, records)
                # Only a job that simply runs or waits is taken over, with its one record.
                if not job.has_client and job.record and len(records) == before - 1:
                    self._record_keys[name] = job.record.event.key
        for request in fleet.all(scheduling.CONTAINERS_REQUESTED):
            if (owner := jobs.get(request.event.job or "")) and owner.has_client:
                _read_request(owner, request, records)
        self._add_ranks([gang for job in anew for gang in job.gangs])
        live = {gang.key: gang for gang in _gangs_not_stopping(jobs.values()) if gang.grant}
        ending = {key: each for key, each in self._ranks.items() if key not in live}
        return JobTable(jobs, live, ending, [each.event for each in records.values()])

    def _read_orders(self, fleet: Fleet) -> None:
        """Update the orders and reports of the attempts that have changed."""
        for key in sorted(self._orders.update(fleet) | self._reports.update(fleet)):
            if orders := self._orders.attempts.get(key):
                reports = self._reports.attempts.get(key, {})
                answers = {node: report for node, report in reports.items() if node in orders}
                self._ranks[key] = OrderedRanks(dict(orders), answers)
            else:
                self._ranks.pop(key, None)

    def _add_ranks(self, gangs: list[Gang]) -> None:
        """Fill in each gang's `ranks`, `granted` and `held`. Each grant is decoded only once."""
        for gang in gangs:
            gang.ranks = self._ranks.get(gang.key, _NO_RANKS)
            if gang.record and (grant := gang.grant):
                last = self._table.live.get(gang.key)
                is_known = last is not None and last.record is gang.record
                layout = last.granted if last and is_known else decode_placement(grant.placement)
                gang.held = gang.granted = layout
                if gang.released:
                    busy = gang.ranks.outstanding.nodes.values()
                    gang.held = gang.granted.without(set(gang.released).difference(*busy))
                elif gang.recovers and (roster := gang.ranks.roster):
                    gang.held = roster.held(gang.granted, gang.ranks.exits)


_Records = dict[ConditionKey | None, AnyCondition]


def _claim(records: _Records, job: SubmittedJob, condition: str) -> AnyCondition | None:
    """Remove and return the job's record of that name.

    A record of an earlier job with the same name stays in `records`, and so becomes an orphan.
    """
    key = ConditionKey(scheduling.JOB_SUBMITTED.space, None, condition)
    if (record := records.get(key)) is None:
        return None
    ours = names.is_attempt_of(job.seq, record.event.attempt or "")
    submissions = job.submitted.id, (job.spec.origin or job.submitted).id
    whole_job = record.event.attempt is None and record.event.cause in submissions
    return records.pop(key) if ours or whole_job else None


def _read_job(job: SubmittedJob, records: _Records) -> None:
    """Attach the job's own records, and its one gang unless it has a client."""
    condition = names.ATTEMPT.name(job.name)
    job.record = _claim(records, job, condition)
    stop = _claim(records, job, names.STOP.name(job.name))
    job.stop = stop if stop and scheduling.JOB_STOPPING.matches(stop.event) else None
    job.heartbeat = _claim(records, job, names.HEARTBEAT.name(job.name))
    if job.spec.need and job.spec.launch:
        attempt = (job.record and job.record.event.attempt) or job.attempt_name(1)
        if job.log_id and not job.started:  # an earlier log may have gone on to use the old name
            attempt = job.attempt_name(names.attempt_number(attempt))
        wants = job.spec.need, job.spec.priority, job.spec.launch
        job.gangs.append(Gang(job, attempt, condition, job.submitted, *wants, job.record))


def _read_request(
    job: SubmittedJob, request: OpenCondition[scheduling.ContainerRequest], records: _Records
) -> None:
    """Add a gang for a client's request, unless the request is an earlier job's."""
    attempt, asked = request.event.attempt, request.payload
    if attempt and _claim(records, job, names.REQUEST.name(job.name, attempt)) is request:
        condition = names.GRANT.name(job.name, attempt)
        wants = asked.need, asked.priority, asked.launch
        gang = Gang(job, attempt, condition, request.event, *wants, _claim(records, job, condition))
        gang.active, gang.released = asked.active, asked.released
        gang.client_holds = asked.granted
        job.gangs.append(gang)

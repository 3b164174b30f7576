"""Adds up what each queue and user uses, and works out how much they may use.

The formulas are those of YARN's capacity scheduler, and a job's *coordinator* is YARN's
ApplicationMaster. Limits are not stored, but worked out in each pass from the healthy capacity, so
that they shrink when chips are lost.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from ftbus import catalog
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import JobTable, SubmittedJob

scheduling = catalog.scheduling

_NOTHING = Amount()
ROOT = ""
ONE_QUEUE = {scheduling.DEFAULT: scheduling.Queue(guarantee="100%")}

UsageKind = Literal["used", "pending", "reserved", "coordinator"]
Account = tuple[str, str, str]  # partition, queue and user


@dataclass(slots=True)
class Usage:
    """What a queue, or one user in it, runs on, waits for, has reserved, and coordinates with."""

    used: Amount = _NOTHING
    pending: Amount = _NOTHING
    reserved: Amount = _NOTHING
    coordinator: Amount = _NOTHING


class Limits(NamedTuple):
    """What a queue can count on, and the most that it may use while others leave room."""

    guarantee: Amount
    ceiling: Amount


def parent_of(queue: str) -> str:
    return queue.rpartition("/")[0]


def ancestry(queue: str) -> Iterator[str]:
    """Yield the queue and then its ancestors, without the root."""
    while queue != ROOT:
        yield queue
        queue = parent_of(queue)


def rejection_reason(queues: Mapping[str, scheduling.Queue], queue: str) -> str | None:
    """Return why a new job cannot enter the queue, or None if it can."""
    leaves = sorted(queues.keys() - set(map(parent_of, queues)))
    if queue not in leaves:
        return f"there is no queue {queue!r} that takes jobs; use {', '.join(leaves)}"
    stopped = next((each for each in ancestry(queue) if queues[each].stopped), None)
    return None if stopped is None else f"the queue {stopped!r} is stopped"


class ChargeTotals:
    """Keeps the sum of each account's charges, and reads again only the jobs that have changed."""

    def __init__(self) -> None:
        self._jobs: dict[str, SubmittedJob] = {}  # of the last table
        self._charges: dict[str, list[tuple[UsageKind, Amount]]] = {}  # of each of those
        self._totals: dict[tuple[Account, UsageKind], Amount] = {}
        self._counts: Counter[tuple[Account, UsageKind]] = Counter()  # of the charges in each

    def of(self, table: JobTable) -> Mapping[tuple[Account, UsageKind], Amount]:
        last, jobs, self._jobs = self._jobs, table.jobs, table.jobs
        if jobs is not last:
            for name in [name for name, job in last.items() if jobs.get(name) is not job]:
                self._add(last[name], self._charges.pop(name), -1)
            for name in [name for name, job in jobs.items() if last.get(name) is not job]:
                self._charges[name] = list(_charges(jobs[name]))
                self._add(jobs[name], self._charges[name], 1)
        return self._totals

    def _add(self, job: SubmittedJob, charges: list[tuple[UsageKind, Amount]], sign: int) -> None:
        for kind, amount in charges:
            key, signed = (_account(job), kind), Amount(*(sign * each for each in amount))
            self._totals[key] = self._totals.get(key, _NOTHING).plus(signed)
            self._counts[key] += sign
            if not self._counts[key]:
                del self._totals[key], self._counts[key]


class QueueAccounting:
    """The usage and the limits of every queue during one pass.

    `rows` has the usage of each queue in each partition: in total, with None for the user, and for
    each user. A queue's usage includes that of its children.
    """

    def __init__(
        self,
        queues: Mapping[str, scheduling.Queue],
        capacity: Mapping[str, Amount],
        table: JobTable,
        totals: ChargeTotals | None = None,  # from earlier passes, which only saves time
    ) -> None:
        self.queues = queues
        self.capacity = capacity  # healthy, by partition
        self.rows: dict[tuple[str, str, str | None], Usage] = {}  # by partition, queue and user
        self._limits: dict[tuple[str, str], Limits] = {}
        for (account, kind), amount in (totals or ChargeTotals()).of(table).items():
            self._add(account, kind, amount)

    def charge(self, job: SubmittedJob, kind: UsageKind, amount: Amount) -> None:
        """Count what this pass has just given to the job."""
        self._add(_account(job), kind, amount)

    def _add(self, account: Account, kind: UsageKind, amount: Amount) -> None:
        partition, leaf, owner = account
        for queue in (*ancestry(leaf), ROOT):
            for user in (None, owner):
                row = self.rows.setdefault((partition, queue, user), Usage())
                setattr(row, kind, getattr(row, kind).plus(amount))

    def usage(self, partition: str, queue: str, user: str | None = None) -> Usage:
        return self.rows.get((partition, queue, user)) or Usage()

    def limits(self, partition: str, queue: str) -> Limits:
        if queue == ROOT or queue not in self.queues:
            # The jobs of a queue that has been removed may finish, with no guarantee.
            whole = self.capacity.get(partition, Amount())
            return Limits(whole if queue == ROOT else Amount(), whole)
        if (partition, queue) not in self._limits:
            parent = self.limits(partition, parent_of(queue))
            share = self._bounds(partition, queue).ceiling
            if isinstance(share, str):
                ceiling = parent.ceiling.scaled(_fraction(share))
            else:
                ceiling = parent.ceiling._replace(chips=min(share, parent.ceiling.chips))
            guarantee = parent.guarantee.scaled(self._guaranteed_part(partition, queue, parent))
            self._limits[partition, queue] = Limits(guarantee.at_most(ceiling), ceiling)
        return self._limits[partition, queue]

    def _bounds(self, partition: str, queue: str) -> scheduling.Bounds:
        return self.queues[queue].partitions.get(partition, self.queues[queue])

    def _guaranteed_part(self, partition: str, queue: str, parent: Limits) -> Fraction:
        """Return the queue's fraction of its parent's guarantee.

        When siblings are promised more than there is, all shrink in proportion.
        """

        def promised(name: str) -> Fraction:
            share = self._bounds(partition, name).guarantee
            if isinstance(share, str):
                return _fraction(share)
            return Fraction(share, parent.guarantee.chips or 1)

        siblings = (each for each in self.queues if parent_of(each) == parent_of(queue))
        return promised(queue) / max(1, sum(map(promised, siblings)))

    def is_under_guarantee(self, partition: str, queue: str) -> bool:
        guarantee = self.limits(partition, queue).guarantee
        return self.usage(partition, queue).used.chips < guarantee.chips

    def full_queue(
        self, job: SubmittedJob, demand: Amount, *, when_empty: bool = False
    ) -> str | None:
        """Return the highest of the job's queues whose ceiling the demand would break, if any.

        With `when_empty`, present usage is ignored, which tells whether the demand could ever fit.
        """
        partition = job.spec.partition
        for queue in reversed([*ancestry(job.spec.queue)]):
            ceiling = self.limits(partition, queue).ceiling
            # A ceiling of the whole partition is no limit: placement tells whether there is room.
            if ceiling == self.capacity.get(partition):
                continue
            used = _NOTHING if when_empty else self.usage(partition, queue).used
            if not ceiling.minus(used).covers(demand):
                return queue
        return None

    def coordinator_limit(self, partition: str, queue: str, user: str | None = None) -> Amount:
        """Return how much the coordinators of the queue's jobs, or of one user's, may take."""
        settings = self.queues.get(queue) or scheduling.Queue()
        guarantee, ceiling = self.limits(partition, queue)
        part = _exact(settings.coordinator_percent) / 100
        others = self.usage(partition, ROOT).used.minus(self.usage(partition, queue).used)
        reach = self.limits(partition, ROOT).ceiling.minus(others).at_most(ceiling)
        base = reach.at_least(guarantee) if partition == scheduling.DEFAULT else guarantee
        limit = base.scaled(part, math.ceil)
        if user is None:
            return limit
        users = {user} | {each for *at, each in self.rows if at == [partition, queue] and each}
        share = max(_exact(settings.minimum_user_percent) / 100, Fraction(1, len(users)))
        weighted = min(share * _exact(settings.user_weights.get(user, 1)), Fraction(1))
        factor = part * weighted * _exact(settings.user_limit_factor)
        return guarantee.scaled(factor, math.ceil).at_most(limit)

    def admits_coordinator(self, job: SubmittedJob) -> bool:
        """Whether the job's coordinator fits within the limits of its queue and of its user.

        A limit is waived while nothing is charged to it, so that one job can always start.
        """
        partition, queue = job.spec.partition, job.spec.queue
        for user in (None, job.user):
            charged = self.usage(partition, queue, user).coordinator
            left = self.coordinator_limit(partition, queue, user).minus(charged)
            if any(charged) and not left.covers(Amount.of(job.spec.coordinator)):
                return False
        return True


def _account(job: SubmittedJob) -> Account:
    return job.spec.partition, job.spec.queue, job.user


def _charges(job: SubmittedJob) -> Iterator[tuple[UsageKind, Amount]]:
    if job.started:
        yield "coordinator", Amount.of(job.spec.coordinator)
    for gang in () if job.stop else job.gangs:
        if gang.grant:
            yield "used", Amount.of(gang.need.each, gang.held.count)
        elif gang.waits:
            yield "pending", gang.demand
            if gang.record:
                yield "reserved", Amount.of(gang.record.payload.reserved)


def _fraction(percentage: str) -> Fraction:
    return Fraction(percentage.removesuffix("%")) / 100


def _exact(number: float) -> Fraction:
    """Convert by way of the decimal text, so that 0.1 is exactly a tenth."""
    return Fraction(str(number))

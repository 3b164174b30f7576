"""Takes up the work that a restore or a wipe has removed from the store.

The store is then behind the world. Agents know better: each publishes the orders that it remembers
(ORDER_REMEMBERED), and then names the new log in its inventory. A client publishes its job
and its grants again. From these, the scheduler rebuilds one condition at a time:

    the submission ──► the orders ──► the grant ──► close what the agents remembered

While it waits for an agent, or has such a step to take, it decides nothing else. Any other decision
would rest on a half-built table, in which running ranks look like leftovers and their chips free.
Each step is derived from the bus again, so a scheduler that dies in between loses nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ftbus import Draft, Event, InvalidInput, catalog
from ftbus.hostlist import expand
from ftbus.limits import RANKS
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.state import NodeState, OpenCondition
from ftbus_agents.scheduler.builtin import lifecycle, names, orders
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable, SubmittedJob
from ftbus_agents.scheduler.builtin.layout import Layout, decode_placement
from ftbus_agents.scheduler.core.cluster import Attempt
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

_SETTLE_S = 2.0  # for the other nodes of a job to reconnect too
_PATIENCE_S = 60.0  # for an agent's answer, or for the steps that one of its events asks for
# A job that the store does not have is taken on an agent's word, and may later restart on other
# nodes. That word counts for only this long in a new log, since root on any node can give it.
ADOPTION_S = 3600.0
_MOST_CHIPS = 1024  # of one node
_EARLIER_LOG = "earlier"  # in an order: its ranks were started once, and must not be again

Remembered = OpenCondition[scheduling.RememberedOrder]


@dataclass
class _RememberedAttempt:
    """What all the nodes of one attempt remember of it."""

    key: Attempt
    nodes: list[Remembered]

    @cached_property
    def end(self) -> scheduling.AttemptEnd | None:
        ends = [each.payload.order.end for each in self.nodes]
        outcome = next((each for each in ends if isinstance(each, scheduling.Outcome)), None)
        return outcome or next(filter(None, ends), None)

    @cached_property
    def copy(self) -> scheduling.JobCopy | None:
        """The job that the orders came with, or None if they had none that makes sense."""
        copy = next(filter(None, (each.payload.order.job for each in self.nodes)), None)
        if copy is None or not names.is_attempt_of(copy.origin.seq, self.key[1]):
            return None
        need = (copy.request or copy.submission).need
        return copy if need and _layout(copy.grant, need) else None

    @property
    def age(self) -> tuple[float, int]:
        """A key that sorts the attempts of all jobs with one name, the oldest first."""
        return (self.copy.origin.time, names.attempt_number(self.key[1])) if self.copy else (0, 0)

    @property
    def launch(self) -> scheduling.Launch:
        return self.nodes[0].payload.order.launch

    @property
    def cause(self) -> Event:
        return self.nodes[0].event


class Adoption:
    """Decides the steps of adoption. It holds when it began to wait for each thing, and no more."""

    def __init__(self, log_id: str | None) -> None:
        self._log_id = log_id
        self._behind = NodeIndex(
            self._unsynced, [catalog.npu.NPU_INVENTORY, catalog.bus.CLIENT_LOST]
        )
        self._noticed: dict[str, float] = {}  # by event id

    def _unsynced(self, node: NodeState) -> Event | None:
        """Return a node's inventory if it names an earlier log, unless the node is lost."""
        old = (
            each
            for each in node.all(catalog.npu.NPU_INVENTORY)
            if each.outline and each.outline.synced_log not in (None, self._log_id)
        )
        return None if node.lost else next((each.event for each in old), None)

    def catch_up(self, run: SchedulerPass, table: JobTable, since: float) -> bool:
        """Take the next steps, and return whether the store has caught up with the world.

        `since` is when a scheduler first worked in this log.
        """
        # Only a restored store has nodes to wait for. Elsewhere one odd inventory would stall all.
        is_restored = run.settings.restored_at is not None and run.now < since + ADOPTION_S
        unsynced = list(self._behind.of(run.fleet).values()) if is_restored else []
        remembered = run.fleet.all(scheduling.ORDER_REMEMBERED)
        claims = [gang for gang in table.waiting if gang.client_holds and not gang.job.stop]
        events = [*unsynced, *(each.event for each in remembered), *(g.request for g in claims)]
        self._noticed = {each.id: self._noticed.get(each.id, run.now) for each in events}
        if not all(self._is_overdue(run, each) for each in unsynced):
            self._noticed = {each.id: self._noticed[each.id] for each in unsynced}
            return False
        by_job: dict[str, list[Remembered]] = {}
        for each in remembered:
            by_job.setdefault(each.event.job or "", []).append(each)
        for name, nodes in by_job.items():
            if not run.reached(nodes[0].stored_at + _SETTLE_S):
                continue
            job = _JobAdoption(run, table, name, nodes, may_adopt=run.now < since + ADOPTION_S)
            steps = [] if self._is_overdue(run, nodes[0].event) else job.next_step()
            run.decision.drafts += steps
            for each in () if steps else nodes:
                run.close(each.event, scheduling.SCHEDULING_CLOSED, "the scheduler has read it")
        for gang in () if remembered else claims:  # the nodes' own word comes first
            if run.reached(gang.request.stored.timestamp() + _SETTLE_S):
                overdue = self._is_overdue(run, gang.request)
                run.decision.drafts += _answer_claim(run, table, gang, overdue=overdue)
        return not remembered and not claims

    def _is_overdue(self, run: SchedulerPass, event: Event) -> bool:
        return run.reached(self._noticed[event.id] + _PATIENCE_S)


class _JobAdoption:
    """Compares what the nodes remember under one job's name with what the store has."""

    def __init__(
        self,
        run: SchedulerPass,
        table: JobTable,
        name: str,
        remembered: list[Remembered],
        *,
        may_adopt: bool,
    ) -> None:
        self._run, self._table, self._name, self._may_adopt = run, table, name, may_adopt
        self._job = table.jobs.get(name)
        attempts: dict[str, list[Remembered]] = {}
        for each in remembered:
            if name and each.event.attempt and each.event.node and _is_plausible(each):
                attempts.setdefault(each.event.attempt, []).append(each)
        found = (_RememberedAttempt((name, attempt), nodes) for attempt, nodes in attempts.items())
        self._attempts = sorted(found, key=lambda each: each.age)

    def next_step(self) -> list[Draft]:
        """Return the drafts of the next step, or none if the store now agrees with the nodes."""
        if leftovers := [each for each in self._table.orphans if each.job == self._name]:
            note = catalog.Note(reason="its job or request is over")
            return [scheduling.SCHEDULING_CLOSED.closing(each, note) for each in leftovers]
        return next(filter(None, map(self._step_for, self._attempts)), [])

    def _step_for(self, attempt: _RememberedAttempt) -> list[Draft]:
        job, copy, end = self._job, attempt.copy, attempt.end
        if copy is None:
            return self._reopen(attempt, end)
        is_same_job = job is not None and job.origin.id == copy.origin.id
        if not self._is_believed(attempt):
            is_over = is_same_job or self._is_superseded(attempt)
            return self._reopen(attempt, end or ("moved" if is_over else None))
        if job and is_same_job and isinstance(end, scheduling.Outcome) and not job.stop:
            return [lifecycle.stop_draft(job.submitted, end)]
        if self._is_superseded(attempt):
            return self._reopen(attempt, end or "moved")
        if not (job and is_same_job):
            return self._reopen(attempt, end) if end else self._resubmit(attempt, copy)
        if job.stop:
            return self._reopen(attempt, orders.shortened(job.stop.payload))
        if copy.request:
            return self._adopt_grant(job, attempt, copy.grant, copy.request)
        return self._adopt_attempt(job, attempt, copy.grant)

    def _is_believed(self, attempt: _RememberedAttempt) -> bool:
        """Whether these nodes' word may change the job that the store has under this name.

        Root on any node can give that word, at any time. So a node that is not one of the job's own
        is believed only where the store may really be behind.
        """
        if (job := self._job) is None:
            return True
        own = {node for gang in job.gangs for node in gang.granted.nodes}
        if any(each.event.node in own for each in attempt.nodes):
            return True
        restored_at = self._run.settings.restored_at or 0.0
        is_from_earlier_log = job.spec.origin is not None or job.origin.time <= restored_at
        return is_from_earlier_log and (self._may_adopt or not own)

    def _is_superseded(self, attempt: _RememberedAttempt) -> bool:
        """Whether some node knows that the job has ended, or knows of a later run."""
        assert attempt.copy is not None
        for other in self._attempts:
            if other.copy and other.copy.origin.id == attempt.copy.origin.id:
                is_later = other.age > attempt.age and not attempt.copy.request
                if is_later or isinstance(other.end, scheduling.Outcome):
                    return True
            elif other.age > attempt.age:
                return True
        return False

    def _resubmit(self, attempt: _RememberedAttempt, copy: scheduling.JobCopy) -> list[Draft]:
        """Put a job back that the store does not have, or else leave its ranks as orphans."""
        job = self._job
        if not self._may_adopt or (job and job.origin.time > copy.origin.time):
            return self._reopen(attempt, None)
        if job:  # its name was used again, so it had finished
            reason = "it had finished, but its outcome was lost with the store"
            unknown = scheduling.Outcome(state="failed", reason=reason)
            return [lifecycle.finished_draft(job, job.stop.payload if job.stop else unknown)]
        launch = None if copy.request else attempt.launch
        draft = scheduling.JOB_SUBMITTED.draft(
            copy.submission.model_copy(update={"launch": launch, "origin": copy.origin}),
            job=self._name,
            owner=attempt.cause.owner,
            condition=names.JOB.name(self._name),
            expect="absent",
        )
        return [draft]

    def _adopt_attempt(
        self, job: SubmittedJob, attempt: _RememberedAttempt, grant: scheduling.Grant
    ) -> list[Draft]:
        """Make it the job's current attempt, unless the store has a later one."""
        if job.has_client:
            return []
        gang, number = job.gangs[0], names.attempt_number(attempt.key[1])
        current = names.attempt_number(gang.attempt)
        if gang.waits:
            is_current = number >= current
        else:  # an attempt that was started in this log stands, whatever went before
            is_later = number > current and gang.attempt != job.attempt_name(current)
            is_current = is_later or gang.key == attempt.key
        if not is_current:
            return self._reopen(attempt, "moved")
        if attempt.end:
            wait = scheduling.Wait(
                reason="its last attempt is ending",
                failures=grant.failures,
                restarts=grant.restarts,
            )
            draft = lifecycle.next_record(gang, scheduling.JOB_WAITING, wait)
            return [replace(draft, attempt=job.attempt_name(number + 1), owner=attempt.cause.owner)]
        if gang.recovers and (missing := list(self._orders_with_standbys(attempt))):
            return missing
        return _grant_again(self._run, gang, attempt.key[1], grant, attempt.cause, _EARLIER_LOG)

    def _orders_with_standbys(self, attempt: _RememberedAttempt) -> Iterator[Draft]:
        """Draft the orders that the store lacks, or has too old. No grant lists the standbys."""
        condition = names.ORDER.name(*attempt.key)
        for each in attempt.nodes:
            node, order = each.event.node or "", each.payload.order
            stored = self._run.fleet.get(scheduling.RANKS_ORDERED, node, condition)
            if stored is None:
                again = order.model_copy(update={"log": _EARLIER_LOG})
                yield orders.order_draft(again, node, attempt.key, each.event)
            elif order.devices.keys() - stored.payload.devices.keys():
                yield orders.amended(stored, devices=order.devices, replaced=order.replaced)

    def _adopt_grant(
        self,
        job: SubmittedJob,
        attempt: _RememberedAttempt,
        grant: scheduling.Grant,
        request: scheduling.ContainerRequest,
    ) -> list[Draft]:
        """Put a client's request and its grant back. The client corrects the request if it can."""
        gang = next((each for each in job.gangs if each.key == attempt.key), None)
        is_lost = gang is not None and not gang.waits and not gang.grant
        if gang and attempt.end and not is_lost:
            note = catalog.Note(reason="it had ended before the store was restored")
            return [lifecycle.next_record(gang, scheduling.CONTAINERS_LOST, note)]
        if attempt.end or is_lost or not job.has_client:
            return self._reopen(attempt, "moved")
        if gang and gang.launch:
            return _grant_again(self._run, gang, gang.attempt, grant, attempt.cause, _EARLIER_LOG)
        if not self._may_adopt:
            return self._reopen(attempt, None)
        released = sorted(rank for each in attempt.nodes for rank in each.payload.order.stop)
        draft = scheduling.CONTAINERS_REQUESTED.draft(
            request.model_copy(update={"launch": attempt.launch, "released": tuple(released)}),
            job=self._name,
            attempt=attempt.key[1],
            condition=names.REQUEST.name(*attempt.key),
            cause=job.submitted.id,
            expect=gang.request if gang else "absent",
        )
        return [draft]

    def _reopen(
        self, attempt: _RememberedAttempt, end: scheduling.AttemptEnd | None
    ) -> list[Draft]:
        """Open the orders of ranks that run, but that no job takes, so that their chips are taken.

        With an `end` the ranks are then stopped, like those of any attempt that is over. With none,
        nothing shows that their work is unwanted, so they run on. Such ranks are orphans, as are
        those of nodes that are not believed: their exit statuses count for no job.
        """
        if attempt.key in self._table.live:
            return []  # an order would add these nodes' exit statuses to those of the live attempt
        is_orphan = not (end and self._is_believed(attempt))
        fields = {"log": _EARLIER_LOG, "end": end, "orphan": is_orphan or None}
        return [
            orders.order_draft(order.model_copy(update=fields), node, attempt.key, each.event)
            for each in attempt.nodes
            for node, order in [(each.event.node or "", each.payload.order)]
            if each.payload.running and not _is_ordered(self._run, node, attempt.key)
        ]


def _is_plausible(remembered: Remembered) -> bool:
    """Whether a scheduler can have given this order, so that events about it are within limits."""
    ranks = remembered.payload.order.devices
    return all(0 <= rank < RANKS for rank in ranks) and sum(map(len, ranks.values())) <= _MOST_CHIPS


def _answer_claim(run: SchedulerPass, table: JobTable, gang: Gang, *, overdue: bool) -> list[Draft]:
    """Give a client the grant that it says it holds, unless those chips have been given away."""
    assert gang.client_holds is not None
    layout = _layout(gang.client_holds, gang.need)
    wanted = layout.without(gang.released).chips if layout else {}
    taken = (
        chips & wanted.get(node, frozenset())
        for other in _layouts_besides(table, gang)
        for node, chips in other.chips.items()
    )
    if layout is None or overdue or any(taken):
        note = catalog.Note(reason="its chips were given away after the store was restored")
        return [lifecycle.next_record(gang, scheduling.CONTAINERS_LOST, note)]
    return _grant_again(
        run, gang, gang.attempt, gang.client_holds, gang.request, run.settings.log_id
    )


def _layouts_besides(table: JobTable, gang: Gang) -> Iterator[Layout]:
    yield from (each.held for each in table.live.values())
    yield from (ranks.outstanding for key, ranks in table.ending.items() if key != gang.key)


def _grant_again(
    run: SchedulerPass,
    gang: Gang,
    attempt: str,
    grant: scheduling.Grant,
    cause: Event,
    log: str | None,
) -> list[Draft]:
    """Draft the attempt's missing orders, or once it has them all, its grant.

    The orders come first. After a wipe some nodes may not be back yet, and a granted attempt with
    no order on a node that the bus does not know has, by the usual rule, lost that node.
    """
    layout = _layout(grant, gang.need)
    if layout is None:
        return []
    granted = replace(gang, attempt=attempt, record=OpenCondition(cause, grant), granted=layout)
    launched = layout.nodes if gang.launch and gang.active else {}
    if missing := [node for node in launched if not _is_ordered(run, node, granted.key)]:
        copy = orders.copy_of(granted)
        return [orders.start_order(granted, node, (), copy, log) for node in missing]
    if gang.grant and gang.attempt == attempt:
        return []
    kind = scheduling.CONTAINERS_GRANTED if gang.job.has_client else scheduling.JOB_STARTED
    return [replace(lifecycle.next_record(gang, kind, grant), attempt=attempt, owner=cause.owner)]


def _is_ordered(run: SchedulerPass, node: str, attempt: Attempt) -> bool:
    return run.fleet.get(scheduling.RANKS_ORDERED, node, names.ORDER.name(*attempt)) is not None


def _layout(grant: scheduling.Grant, need: scheduling.Need) -> Layout | None:
    """Decode a grant that is not the scheduler's own word, or return None if it does not fit."""
    try:
        sizes = (len(expand(block.hosts)) * len(block.devices) for block in grant.placement)
        layout = decode_placement(grant.placement) if sum(sizes) == need.count else None
    except InvalidInput:
        return None
    return layout if layout and layout.count == need.count else None

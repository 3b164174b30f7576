"""Tells each node which ranks to run, and which to end.

An order stays open until its agent has reported every rank ended. So the chips of a node that is
cut off stay taken, and the agent ends the old attempt's ranks as soon as it is back.

Orders also carry what an agent must remember in case the store is lost: a copy of the job, and at
last how the attempt ended. `adoption.py` is the other end of that.
"""

from collections.abc import Iterator
from dataclasses import replace

from ftbus import Draft, Event, catalog
from ftbus_agents.control.shared_pages import SharedPages, WantedPage
from ftbus_agents.fleet.indexes import FamilyIndex
from ftbus_agents.fleet.names import (
    ORPHAN_PAGES,
    SHARED_PAGES,
    SILENT_AGENT,
    STRANDED_PAGES,
    UNENDED_PAGES,
    ConditionFamily,
)
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable, OrderedRanks, SubmittedJob
from ftbus_agents.scheduler.builtin.layout import Devices
from ftbus_agents.scheduler.builtin.lifecycle import (
    ENDING_S,
    awaits_verdict,
    is_evacuating,
    is_forgotten,
    is_recovering,
)
from ftbus_agents.scheduler.core.cluster import Attempt
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

_COPY_BYTES = 48_000  # with the command; the rest of an event is left for the node's ranks
_REASON_CHARS = 1000  # of an outcome in an order, which has little room beside the copy
_STRANDED_S = 900.0  # longer than a reset controller waits before it pages for the same silence
_NODE_PAGES = FamilyIndex(catalog.bus.OPERATOR_NEEDED, UNENDED_PAGES, STRANDED_PAGES)
_ORPHAN_PAGES = FamilyIndex(catalog.bus.OPERATOR_NEEDED, ORPHAN_PAGES)
_REPAIR_PAGES = SharedPages(SHARED_PAGES)  # the repair controller's, which are only read here


def plan_orders(run: SchedulerPass, table: JobTable, shared: SharedPages) -> None:
    """Bring the orders of all attempts up to date, and page for ranks that need a person."""
    for gang in table.in_transition.values():
        if gang.launch and gang.active:
            _order_gang(run, gang)
    for gang in table.recovering:
        _note_replaced(run, gang)
    wanted, orphans = list(_stranded(run, table)), []
    for (name, attempt), ranks in table.ending.items():
        for node, page in _end_attempt(run, table.jobs.get(name), attempt, ranks):
            if isinstance(page, WantedPage):
                wanted.append((node, page))
            else:
                orphans.append(page)
    shared.keep_open(run, _NODE_PAGES.of(run.fleet), wanted)
    run.keep_open(_ORPHAN_PAGES.of(run.fleet), orphans, catalog.bus.INCIDENT_CLOSED)


def _order_gang(run: SchedulerPass, gang: Gang) -> None:
    """Order the gang's ranks on each node, and stop those that are released or must abort."""
    orders = gang.ranks.orders
    # The peers of a failed rank get a moment to abort, and to say so, by themselves.
    failure = None if gang.job.has_client else gang.ranks.failure
    stop_all = (
        failure
        and not (is_evacuating(run, gang) or is_recovering(run, gang))
        and run.reached(failure.stored.timestamp() + run.settings.abort_s)
    )
    log_id = run.settings.log_id
    needs_copy = log_id is not None and gang.ranks.lacks_copy
    if not stop_all and not gang.released and gang.all_ordered and not needs_copy:
        return
    copy = copy_of(gang) if log_id else None
    for node, ranks in (gang.held if gang.recovers else gang.granted).nodes.items():
        stop = tuple(rank for rank in ranks if stop_all or rank in gang.released)
        if node not in orders:
            if not is_forgotten(run, node):
                run.publish(start_order(gang, node, stop, copy, log_id))
        elif not set(stop) <= set(orders[node].payload.stop):
            run.publish(amended(orders[node], stop=stop))
        elif needs_copy and orders[node].payload.log is None:
            run.publish(amended(orders[node], job=copy, log=log_id))


def _note_replaced(run: SchedulerPass, gang: Gang) -> None:
    """Write into each order which of its processes have lost their ranks to standbys.

    The report that says so is another node's, and goes if that node is forgotten. The exit status
    of a process that was replaced must not then pass for its rank's.
    """
    roster = gang.ranks.roster
    if roster is None or not roster.replaced:
        return
    for order in gang.ranks.orders.values():
        replaced = tuple(each for each in order.payload.devices if each in roster.replaced)
        if replaced != (order.payload.replaced or ()):
            run.publish(amended(order, replaced=replaced))


def copy_of(gang: Gang) -> scheduling.JobCopy | None:
    """Return what the gang's orders say of its job, or None if that would not fit into them."""
    assert gang.grant and gang.launch
    job = gang.job
    request = scheduling.ContainerRequest(need=gang.need, priority=gang.priority, active=True)
    copy = scheduling.JobCopy(
        origin=job.origin,
        submission=job.spec.model_copy(update={"launch": None, "origin": None}),
        request=request if job.has_client else None,
        grant=gang.grant,
    )
    size = sum(len(each.model_dump_json().encode()) for each in (copy, gang.launch))
    return copy if size <= _COPY_BYTES else None


def start_order(
    gang: Gang,
    node: str,
    stop: tuple[int, ...],
    copy: scheduling.JobCopy | None,
    log: str | None,
    standbys: dict[int, Devices] | None = None,
) -> Draft:
    """Draft a node's first order: for its part of the grant, or else for these standbys."""
    assert gang.record and gang.grant and gang.launch
    order = scheduling.RankOrder(
        launch=gang.launch,
        devices=standbys or gang.granted.nodes[node],
        each=gang.need.each,
        world_size=gang.need.count,
        address=gang.grant.address,
        port=gang.grant.port,
        stop=stop,
        log=log,
        job=copy,
    )
    return order_draft(order, node, gang.key, gang.record.event)


def order_draft(order: scheduling.RankOrder, node: str, attempt: Attempt, cause: Event) -> Draft:
    """Draft an order that is not open yet, for the owner of `cause`."""
    return scheduling.RANKS_ORDERED.draft(
        order,
        node=node,
        job=attempt[0],
        attempt=attempt[1],
        ranks=list(order.devices),
        owner=cause.owner,
        condition=names.ORDER.name(*attempt),
        cause=cause.id,
        expect="absent",
    )


def amended(order: OpenCondition[scheduling.RankOrder], **fields: object) -> Draft:
    """Draft a replacement of the open order, such as one that tells the agent to `stop` ranks."""
    payload = order.payload.model_copy(update=fields)
    return replace(scheduling.RANKS_ORDERED.closing(order.event, payload), closes=False)


def shortened(outcome: scheduling.Outcome) -> scheduling.Outcome:
    """Make an outcome fit into an order. One that is too large to send would stop no rank."""
    return outcome.model_copy(update={"reason": outcome.reason[:_REASON_CHARS]})


def _end_attempt(
    run: SchedulerPass, job: SubmittedJob | None, attempt: str, ranks: OrderedRanks
) -> Iterator[tuple[str, Draft | WantedPage]]:
    """Stop an ended attempt's ranks and close its orders. Yield the pages that its nodes need.

    A page for orphans is never shared, since nothing else names their job.
    """
    outstanding = ranks.outstanding.nodes
    for node, order in ranks.orders.items():
        end = order.payload.end
        if job and names.is_attempt_of(job.seq, attempt) and not order.payload.orphan:
            end = shortened(job.stop.payload) if job.stop else "moved"
        if node not in outstanding:
            # Closing an order also closes its report, which may be part of the proof of success.
            if not (job and awaits_verdict(job, attempt, ranks)):
                closed = scheduling.OrderClosed(reason="its ranks have ended", end=end)
                run.publish(scheduling.SCHEDULING_CLOSED.closing(order.event, closed))
        elif order.payload.orphan and not end:
            if node == next(iter(outstanding)):
                reason = f"Ranks of {order.event.job} outlived a restore, and cannot be adopted"
                remedy = "They keep their chips. Let them finish, or end them on their nodes."
                yield node, _page(ORPHAN_PAGES, order.event, reason, remedy)
        elif len(order.payload.stop) < len(order.payload.devices):
            run.publish(amended(order, stop=tuple(order.payload.devices), end=end))
        elif (
            node in ranks.reports
            and not run.fleet.nodes[node].lost
            and run.reached(due := _stop_received_at(ranks, node) + ENDING_S)
        ):
            reason = "Ranks of an attempt that is over cannot be ended, and keep their chips"
            remedy = "Look for processes that are stuck in the driver, and reboot the node."
            page = _page(UNENDED_PAGES, order.event, reason, remedy)
            yield node, WantedPage("unended", due, page)


def _stranded(run: SchedulerPass, table: JobTable) -> Iterator[tuple[str, WantedPage]]:
    """Yield a page for each job whose every node is silent, unless that silence has a page already.

    With no peer to fail, such a job would never move, and without an acting reset controller
    nobody would hear of it.
    """
    unknowns = run.fleet.all(scheduling.JOB_STATE_UNKNOWN)
    paged_until = _REPAIR_PAGES.covered_until(run.fleet, SILENT_AGENT) if unknowns else 0.0
    for unknown in unknowns:
        event, node = unknown.event, run.fleet.node(unknown.event.node or "")
        gang = table.live.get((event.job or "", event.attempt or ""))
        left = gang.ranks.outstanding.nodes if gang else {}
        if next(iter(left), None) != node.name or not all(run.fleet.node(e).lost for e in left):
            continue
        pages = [each.event for each in node.all(catalog.bus.OPERATOR_NEEDED)]
        silent_since = node.all(catalog.bus.CLIENT_LOST)[0].stored_at
        if silent_since <= paged_until or any(each.cause == event.cause for each in pages):
            continue
        draft = None
        if run.reached(unknown.stored_at + _STRANDED_S):
            silence = f"the agent of {node.name} is silent"
            reason = f"The state of the job {event.job} is unknown: {silence}"
            remedy = "Start the agent. If the node is gone, `ftbus node forget` runs the job again."
            draft = _page(STRANDED_PAGES, event, reason, remedy)
        yield node.name, WantedPage(SILENT_AGENT, silent_since, draft)


def _page(family: ConditionFamily, about: Event, reason: str, remedy: str) -> Draft:
    return catalog.bus.OPERATOR_NEEDED.draft(
        catalog.bus.Page(reason=reason, remedy=remedy),
        node=about.node,
        job=about.job,
        attempt=about.attempt,
        condition=family.name(about.job, about.attempt),
        cause=about.id,
    )


def _stop_received_at(ranks: OrderedRanks, node: str) -> float:
    """Return when the agent got the order to stop, which may be long after it was given.

    An agent reports again when it gets that order, so the later of the two events tells the time.
    """
    return max(ranks.orders[node].stored_at, ranks.reports[node].stored_at)

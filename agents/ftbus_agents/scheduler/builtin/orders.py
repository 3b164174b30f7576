"""Tells each node which ranks to run, and which to end.

An order stays open until its agent has reported every rank ended. So the chips of a node that is
cut off stay taken, and the agent ends the old attempt's ranks as soon as it is back.
"""

from dataclasses import replace

from ftbus import Draft, catalog
from ftbus_agents.fleet.names import UNENDED_PAGES
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable, OrderedRanks
from ftbus_agents.scheduler.builtin.lifecycle import ENDING_S, is_evacuating, is_forgotten
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling


def plan_orders(run: SchedulerPass, table: JobTable) -> None:
    """Bring the orders of all attempts up to date, and page for ranks that cannot be ended."""
    for gang in table.in_transition.values():
        if gang.launch and gang.active:
            _order_gang(run, gang)
    pages = [page for ranks in table.ending.values() for page in _end_attempt(run, ranks)]
    paged = run.fleet.all(catalog.bus.OPERATOR_NEEDED)
    ours = (page for page in paged if UNENDED_PAGES.has(page.event))
    run.keep_open(ours, pages, catalog.bus.INCIDENT_CLOSED)


def _order_gang(run: SchedulerPass, gang: Gang) -> None:
    """Order the gang's ranks on each node, and stop those that are released or must abort."""
    orders = gang.ranks.orders
    # The peers of a failed rank get a moment to abort, and to say so, by themselves.
    failure = None if gang.job.has_client else gang.ranks.failure
    stop_all = (
        failure
        and not is_evacuating(run, gang)
        and run.reached(failure.stored.timestamp() + run.settings.abort_s)
    )
    if not stop_all and not gang.released and gang.all_ordered:
        return
    for node, ranks in gang.granted.nodes.items():
        stop = tuple(rank for rank in ranks if stop_all or rank in gang.released)
        if node not in orders:
            if not is_forgotten(run, node):
                run.publish(_start_order(gang, node, stop))
        elif not set(stop) <= set(orders[node].payload.stop):
            run.publish(_stop_order(orders[node], stop))


def _start_order(gang: Gang, node: str, stop: tuple[int, ...]) -> Draft:
    assert gang.record and gang.grant and gang.launch
    ranks = gang.granted.nodes[node]
    order = scheduling.RankOrder(
        launch=gang.launch,
        devices=ranks,
        each=gang.need.each,
        world_size=gang.need.count,
        address=gang.grant.address,
        port=gang.grant.port,
        stop=stop,
    )
    return scheduling.RANKS_ORDERED.draft(
        order,
        node=node,
        job=gang.job.name,
        attempt=gang.attempt,
        ranks=list(ranks),
        owner=gang.record.event.owner,
        condition=names.ORDER.name(gang.job.name, gang.attempt),
        cause=gang.record.event.id,
        expect="absent",
    )


def _stop_order(order: OpenCondition[scheduling.RankOrder], ranks: tuple[int, ...]) -> Draft:
    """Draft a replacement of the open order, which tells the agent to end these ranks."""
    payload = order.payload.model_copy(update={"stop": ranks})
    return replace(scheduling.RANKS_ORDERED.closing(order.event, payload), closes=False)


def _end_attempt(run: SchedulerPass, ranks: OrderedRanks) -> list[Draft]:
    """Stop an ended attempt's ranks and close its orders. Return the pages for stuck ranks."""
    outstanding, pages = ranks.outstanding.nodes, []
    for node, order in ranks.orders.items():
        if node not in outstanding:
            run.close(order.event, scheduling.SCHEDULING_CLOSED, "its ranks have ended")
        elif len(order.payload.stop) < len(order.payload.devices):
            run.publish(_stop_order(order, tuple(order.payload.devices)))
        elif (
            node in ranks.reports
            and not run.fleet.nodes[node].lost
            and run.reached(_stop_received_at(ranks, node) + ENDING_S)
        ):
            page = catalog.bus.Page(
                reason="Ranks of an attempt that is over cannot be ended, and keep their chips",
                remedy="Look for processes that are stuck in the driver, and reboot the node.",
            )
            event = order.event
            draft = catalog.bus.OPERATOR_NEEDED.draft(
                page,
                node=node,
                job=event.job,
                attempt=event.attempt,
                condition=UNENDED_PAGES.name(event.job, event.attempt),
                cause=event.id,
            )
            pages.append(draft)
    return pages


def _stop_received_at(ranks: OrderedRanks, node: str) -> float:
    """Return when the agent got the order to stop, which may be long after it was given.

    An agent reports again when it gets that order, so the later of the two events tells the time.
    """
    return max(ranks.orders[node].stored_at, ranks.reports[node].stored_at)

"""Tells each node which ranks to run, and which to end.

An order stays open until its agent has reported every rank ended. So the chips of a node that is
cut off stay taken, and the agent ends the old attempt's ranks as soon as it is back.
"""

from dataclasses import replace

from ftbus import Draft, catalog
from ftbus_agents.fleet.names import UNENDED_PAGES
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.scheduler.builtin.jobs import Books, Gang, Running
from ftbus_agents.scheduler.builtin.lifecycle import ENDING_S, is_evacuating, is_forgotten
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling


def plan_orders(run: SchedulerPass, books: Books) -> None:
    for gang in books.unsteady.values():
        if gang.launch and gang.active:
            _run(run, gang)
    pages = [page for running in books.bygone.values() for page in _end(run, running)]
    paged = run.fleet.all(catalog.bus.OPERATOR_NEEDED)
    ours = (page for page in paged if UNENDED_PAGES.has(page.event))
    run.keep_open(ours, pages, catalog.bus.INCIDENT_CLOSED)


def _run(run: SchedulerPass, gang: Gang) -> None:
    orders = gang.running.orders
    # The peers of a failed rank get a moment to abort, and to say so, by themselves.
    failure = None if gang.job.has_client else gang.running.failure
    doomed = (
        failure
        and not is_evacuating(run, gang)
        and run.reached(failure.stored.timestamp() + run.settings.abort_s)
    )
    if not doomed and not gang.released and len(orders) == len(gang.granted.nodes):
        return
    for node, ranks in gang.granted.nodes.items():
        stop = tuple(rank for rank in ranks if doomed or rank in gang.released)
        if node not in orders:
            if not is_forgotten(run, node):
                run.publish(_order(gang, node, stop))
        elif not set(stop) <= set(orders[node].payload.stop):
            run.publish(_stop(orders[node], stop))


def _order(gang: Gang, node: str, stop: tuple[int, ...]) -> Draft:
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
        condition=f"order/{gang.job.name}/{gang.attempt}",
        cause=gang.record.event.id,
        expect="absent",
    )


def _stop(order: OpenCondition[scheduling.RankOrder], ranks: tuple[int, ...]) -> Draft:
    payload = order.payload.model_copy(update={"stop": ranks})
    return replace(scheduling.RANKS_ORDERED.closing(order.event, payload), closes=False)


def _end(run: SchedulerPass, running: Running) -> list[Draft]:
    """Returns the pages for ranks that cannot be ended."""
    unended, pages = running.unended.nodes, []
    for node, order in running.orders.items():
        if node not in unended:
            run.close(order.event, scheduling.SCHEDULING_CLOSED, "its ranks have ended")
        elif len(order.payload.stop) < len(order.payload.devices):
            run.publish(_stop(order, tuple(order.payload.devices)))
        elif (
            node in running.reports
            and not run.fleet.nodes[node].lost
            and run.reached(_told_at(running, node) + ENDING_S)
        ):
            page = catalog.bus.Page(
                reason="Ranks of an attempt that is over cannot be ended, and keep their chips",
                remedy="Look for processes that are stuck in the driver, and reboot the node.",
            )
            event = order.event
            pages.append(
                catalog.bus.OPERATOR_NEEDED.draft(
                    page,
                    node=node,
                    job=event.job,
                    attempt=event.attempt,
                    condition=UNENDED_PAGES.name(event.job, event.attempt),
                    cause=event.id,
                )
            )
    return pages


def _told_at(running: Running, node: str) -> float:
    """An agent reports again when it gets the order to stop, which may be after a long absence."""
    return max(running.orders[node].event.stored, running.reports[node].event.stored).timestamp()

"""Decides when a fault that many nodes share is an outage, and when that outage is over.

fleet/outages.py says what follows from one. Both controllers make this decision, since a site may
run only one of them, and neither can wait for the other: whichever sees the faults first would act
on them. They go by the same conditions and no setting, so they agree. An outage is only
a report, so it needs no --act.
"""

from collections.abc import Iterable, Iterator

from ftbus import catalog
from ftbus.health import Problem
from ftbus.health.outages import counts_towards_outage
from ftbus_agents.control.reconcile import ReconcilePass
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.names import OUTAGES
from ftbus_agents.fleet.outages import WINDOW_S, threshold
from ftbus_agents.fleet.state import Fleet, NodeState, OpenCondition

outages = catalog.outages

_NODES_NAMED = 16


def _shareable_faults(node: NodeState) -> list[Problem] | None:
    """Someone who works on a node may well break its mounts, so maintenance does not count."""
    faults = [each for each in node.problems if counts_towards_outage(each)]
    return faults if faults and not node.in_maintenance else None


_SHAREABLE_FAULTS = NodeIndex(
    _shareable_faults,
    (
        catalog.node.NODE_FAULT, catalog.npu.NPU_INVENTORY, catalog.scheduling.NODE_HELD,
        catalog.operators.FAULTS_SILENCED,
    ),
)  # fmt: skip


def detect_outages(run: ReconcilePass) -> bool:
    """Record any new outage, and return True if there is one.

    The pass must then decide nothing else, because the fleet does not spare those nodes until it
    shows the event. The next pass follows at once.
    """
    if not _SHAREABLE_FAULTS.of(run.fleet):
        return False
    faults = _faults_by_cause(run.fleet)
    new = [
        (cause, burst)
        for cause in sorted(faults)
        if not run.fleet.outage(cause)
        and (burst := _first_burst(faults[cause], _threshold(run.fleet)))
    ]
    for cause, burst in new:
        outage = outages.Outage(
            cause=cause,
            since=burst[-1].since - WINDOW_S,
            detected=run.now,
            nodes=tuple(sorted(each.event.node or "" for each in burst))[:_NODES_NAMED],
        )
        # Controllers may not replace what an operator has opened in this space, however malformed.
        # Nothing is decided until the outage is on record, so trying would stop them for good.
        name = run.fleet.free_name(outages.OUTAGE_DETECTED, OUTAGES.name(cause))
        first = burst[0].event.id
        # It expects nothing. If both controllers publish it, the second only restates the first.
        run.publish(outages.OUTAGE_DETECTED.draft(outage, condition=name, cause=first))
    return bool(new)


def end_outages(run: ReconcilePass) -> None:
    if not run.fleet.all(outages.OUTAGE_DETECTED):
        return
    for opened, nodes in recorded_outages(run.fleet):
        _follow(run, opened, len(nodes), _threshold(run.fleet))


def recorded_outages(
    fleet: Fleet,
) -> Iterator[tuple[OpenCondition[catalog.outages.Outage], set[str | None]]]:
    """Yield each outage that is on record, with the nodes that still have its fault."""
    recorded = fleet.all(outages.OUTAGE_DETECTED)
    faults = _faults_by_cause(fleet) if recorded else {}
    for opened in recorded:
        explained = (each for each in faults.get(opened.payload.cause, ()) if each.in_outage)
        yield opened, {each.event.node for each in explained}


def _threshold(fleet: Fleet) -> int:
    return threshold(len(fleet.all(catalog.npu.NPU_INVENTORY)))


def _faults_by_cause(fleet: Fleet) -> dict[str, list[Problem]]:
    by_cause: dict[str, list[Problem]] = {}
    for faults in _SHAREABLE_FAULTS.of(fleet).values():
        for each in faults:
            by_cause.setdefault(each.shared_cause or "", []).append(each)
    return by_cause


def _first_burst(faults: Iterable[Problem], limit: int) -> list[Problem]:
    """Return the faults of the first `limit` nodes that failed within the window, or none."""
    oldest: dict[str | None, Problem] = {}
    for each in sorted(faults, key=lambda each: (each.since, each.event.seq)):
        oldest.setdefault(each.event.node, each)
    in_order = list(oldest.values())
    for start in range(len(in_order) - limit + 1):
        if in_order[start + limit - 1].since - in_order[start].since < WINDOW_S:
            return in_order[start : start + limit]
    return []


def _follow(
    run: ReconcilePass, opened: OpenCondition[catalog.outages.Outage], nodes: int, limit: int
) -> None:
    """End the outage when its last fault has gone, or a window after most of them have.

    Nodes notice one by one that a server is back. Ending it as soon as few are left would drain
    those few. Any that are left after the window have a fault of their own.
    """
    outage, is_few = opened.payload, nodes < limit
    if not nodes:
        run.close(opened.event, outages.OUTAGE_ENDED, "no node has the fault any more")
    elif is_few != (outage.subsided is not None):
        outage = outage.model_copy(update={"subsided": run.now if is_few else None})
        name, cause = opened.event.condition, opened.event.id
        run.put(outages.OUTAGE_DETECTED.draft(outage, condition=name, cause=cause), opened)
    elif outage.subsided is not None and run.reached(outage.subsided + WINDOW_S):
        run.close(opened.event, outages.OUTAGE_ENDED, "the few faults that are left are local")

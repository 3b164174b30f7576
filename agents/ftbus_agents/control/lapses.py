"""Ends the holds and silences whose time is up.

Both controllers do this, with or without --act and on every node, since it is what the operator
asked for. So either one is enough. If both try, the broker takes the first.
"""

from ftbus import catalog
from ftbus_agents.control.reconcile import ReconcilePass
from ftbus_agents.fleet.holds import OpenHold
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.state import NodeState

operators, scheduling = catalog.operators, catalog.scheduling

_REASON = "its time is up"


def _timed_holds(node: NodeState) -> list[OpenHold] | None:
    return [each for each in node.all(scheduling.NODE_HELD) if each.payload.lasts_s] or None


_TIMED_HOLDS = NodeIndex(_timed_holds, [scheduling.NODE_HELD])


def end_lapsed(run: ReconcilePass) -> None:
    for holds in _TIMED_HOLDS.of(run.fleet).values():
        for hold in holds:
            if run.reached(hold.stored_at + (hold.payload.lasts_s or 0)):
                run.close(hold.event, scheduling.NODE_RELEASED, _REASON)
    for silence in run.fleet.all(operators.FAULTS_SILENCED):
        if run.reached(silence.stored_at + silence.payload.lasts_s):
            run.close(silence.event, operators.SILENCE_ENDED, _REASON)

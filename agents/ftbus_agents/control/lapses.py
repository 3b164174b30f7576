"""Ends the holds and silences whose time is up.

Both controllers do this, with or without --act and on every node, since it is what the operator
asked for. So either one is enough. If both try, the broker takes the first.
"""

from ftbus import catalog
from ftbus_agents.control.reconcile import ReconcilePass

operators, scheduling = catalog.operators, catalog.scheduling

_REASON = "its time is up"


def end_lapsed(run: ReconcilePass) -> None:
    for silence in run.fleet.all(operators.FAULTS_SILENCED):
        if run.reached(silence.stored_at + silence.payload.lasts_s):
            run.close(silence.event, operators.SILENCE_ENDED, _REASON)

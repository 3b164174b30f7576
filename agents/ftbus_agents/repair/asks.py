"""Answers an operator's `ftbus node reset`, `reboot` or `test`.

Each is an open REPAIR_ASKED. It goes through the same handshake as a fault would, and is closed by
REPAIR_ANSWERED. One that cannot be carried out as things stand is declined at once, since a
request that lay in wait could surprise whoever next works on the node.
"""

from typing import Literal, TypeAlias

from ftbus import catalog
from ftbus_agents.fleet.repairs import why_not_possible
from ftbus_agents.fleet.state import NodeState, OpenCondition
from ftbus_agents.repair.reconcile import RepairPass

repairs = catalog.repairs

OpenAsk: TypeAlias = OpenCondition[repairs.RepairAsk]

_LAPSES_S = 86400.0


def why_declined(node: NodeState, ask: OpenAsk, run: RepairPass) -> str | None:
    """Say why a request that has not been carried out yet never will be."""
    settings, wanted = run.settings, ask.payload
    if not settings.act:
        return "the reset controller only observes: it was started without --act"
    if not run.act:
        return f"the reset controller acts only on {settings.only.text}"
    if wanted.remedy != "burn-in" and wanted.remedy not in settings.remedies:
        return f"the reset controller's --remedies does not name {wanted.remedy}"
    if ask.stored_at < settings.restored_at:
        return "the request is from a backup, and may have been carried out since"
    if run.reached(ask.stored_at + _LAPSES_S):
        return "it could not be begun within a day"
    return why_not_possible(node, wanted, ask.event.user)


def answer(
    run: RepairPass,
    ask: OpenAsk,
    outcome: Literal["done", "failed", "declined"],
    reason: str,
    *,
    output: str = "",
    cause: str | None = None,
) -> None:
    payload = repairs.RepairAnswer(outcome=outcome, reason=reason, output=output)
    run.publish(repairs.REPAIR_ANSWERED.closing(ask.event, payload, cause=cause))

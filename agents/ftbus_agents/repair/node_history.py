"""What a node's past repairs limit and demand: its budget, its cool-down, and its burn-in.

All of it is kept in one REPAIR_RECORDED condition. The scheduler holds the node for what that
record says is still to come (fleet/availability.py), and a result is recorded before its request
is closed. So the node is never free between a reboot and its burn-in, or between two rungs.
"""

from collections.abc import Sequence
from typing import Any

from ftbus import catalog
from ftbus_agents.fleet.repairs import (
    BOOTS,
    boot_id_of,
    can_carry_out,
    has_begun,
    history_of,
    open_targets,
    why_burn_in,
)
from ftbus_agents.fleet.state import NodeState, OpenCondition
from ftbus_agents.repair.reconcile import Deferral, RepairPass

repairs = catalog.repairs

_OTHERS_KEPT = 4  # attempts that count against no budget: burn-ins, and what operators asked for
_EMPTY = repairs.RepairHistory()


class NodeHistory:
    """Reads and writes one node's record. `current` is the record less what has lapsed."""

    def __init__(self, node: NodeState, run: RepairPass) -> None:
        self._node, self._run = node, run
        self.record = history_of(node)
        self._as_recorded = self.record.payload if self.record else _EMPTY
        released = [each.stored_at for each in node.all(catalog.resets.NODE_PARDONED)]
        pardons = node.all(catalog.operators.FAULT_PARDONED)
        released += [each.stored_at for each in pardons if each.payload.repair]
        self._released_at = max(released, default=0.0)
        self.current = self._without_lapsed(self._as_recorded) if self.record else _EMPTY

    def _without_lapsed(self, history: repairs.RepairHistory) -> repairs.RepairHistory:
        asks = {each.event.id for each in self._node.all(repairs.REPAIR_ASKED)}
        # An open request's attempts stay, or it would look as if it had not been carried out.
        kept = [each for each in history.attempts if each.asked in asks or self._matters(each)]
        others = [each for each in kept if not _is_charged(each)]
        unfinished, stall = history.unfinished, history.stall
        if unfinished and (
            unfinished.at <= self._released_at
            or boot_id_of(self._node) not in (None, unfinished.boot_id)
        ):
            unfinished = None
        changes = {
            "attempts": tuple(e for e in kept if _is_charged(e) or e in others[-_OTHERS_KEPT:]),
            "unfinished": unfinished,
            "stall": stall if stall and stall.at > self._released_at else None,
        }
        return history.model_copy(update=changes)

    def _matters(self, attempt: repairs.RepairAttempt) -> bool:
        """One that has left its fault open does not lapse, or it would be repeated every day."""
        if attempt.at <= self._released_at:
            return False
        is_in_vain = not attempt.done and not open_targets(self._node).isdisjoint(attempt.faults)
        return self._is_recent(attempt) or is_in_vain

    def _is_recent(self, attempt: repairs.RepairAttempt) -> bool:
        return not self._run.reached(attempt.at + self._run.settings.budget_window_s)

    def has_tried(self, remedy: str, fault: repairs.RepairTarget) -> bool:
        """Whether this rung, or a higher one, has been tried for the fault."""
        rungs = BOOTS[BOOTS.index(remedy) :]
        return any(each.remedy in rungs and fault in each.faults for each in self.current.attempts)

    def budget_is_spent(self, remedy: str) -> bool:
        charged = (each for each in self.current.attempts if _is_charged(each))
        used = sum(each.remedy == remedy and self._is_recent(each) for each in charged)
        return used >= self._run.settings.budget

    def cool_down(self, remedy: str) -> Deferral | None:
        settings = self._run.settings
        boots = [each for each in self.current.attempts if each.remedy in BOOTS]
        if remedy in BOOTS and boots:
            until = boots[-1].at + settings.cool_down_s
            if not self._run.reached(until):
                return Deferral("cool-down", f"the node's last {boots[-1].remedy} is recent", until)
        return None

    def pause_after_stall(self) -> Deferral | None:
        settings, stall = self._run.settings, self.current.stall
        pause_s = max(settings.cool_down_s, settings.retry_s)
        if stall and not self._run.reached(until := stall.at + pause_s):
            return Deferral("stalled", stall.reason, until)
        return None

    def update_burn_in(self, need_a_person: Sequence[repairs.RepairTarget]) -> None:
        """Bring up to date whether a burn-in is due, and which problems' ends will make it so."""
        node, history = self._node, self.current
        due, failed, awaited = history.burn_in_due, history.burn_in_failed, history.awaited
        if node.outline is None:
            return
        if not can_carry_out(node, "burn-in"):
            due, failed, awaited = None, None, ()
        elif not self._run.act:  # nothing will run one, so a person's release has to do
            awaited = ()
            if self.record and self.record.stored_at <= self._released_at:
                due, failed = None, None
        else:
            if why := why_burn_in(node):
                due = why[0]
            elif failed and failed.at <= self._released_at:
                due = "the node was released after a failed burn-in"
            still_open = open_targets(node)
            awaited = tuple(dict.fromkeys(each for each in need_a_person if each in still_open))
        if history is _EMPTY and not (due or failed or awaited):
            return
        changes = {"burn_in_due": due, "burn_in_failed": failed}
        self.current = history.model_copy(
            update={**changes, "awaited": awaited[: repairs.MOST_TARGETS]}
        )

    def tidy(self, *, is_needed: bool) -> bool:
        """Write `current`, or close the record once it is empty. Return whether either was done.

        `is_needed` says whether anything still calls for the repair that has stalled.
        """
        if self.current is _EMPTY:  # there is no record, and nothing to put into one
            return False
        if not is_needed:
            self.current = self.current.model_copy(update={"stall": None})
        if self.current.model_copy(update={"order": None}) == _EMPTY:
            if self.record:
                self._run.end(self.record, "nothing in it counts any more")
            return self.record is not None
        if self.current != self._as_recorded:
            self._write(self.current, self.record.event.id if self.record else None)
        return self.current != self._as_recorded

    def count(
        self,
        order: OpenCondition[repairs.RepairOrder],
        result: OpenCondition[repairs.RepairResult],
    ) -> None:
        """Record how an order ended, and what follows from that."""
        node, wanted, outcome = self._node, order.payload, result.payload
        booted = (outcome.boot_id or boot_id_of(node)) != wanted.boot_id
        begun = booted or has_begun(node, order)
        attempt = repairs.RepairAttempt(
            remedy=wanted.remedy,
            at=result.stored_at,
            done=repairs.REPAIR_DONE.matches(result.event),
            reason=outcome.reason,
            output=outcome.output,
            # An order that the node never took up says nothing about its faults.
            faults=wanted.faults if begun else (),
            boot_id=wanted.boot_id,
            asked=wanted.asked,
            since=wanted.since,
        )
        changes: dict[str, Any] = {"order": order.event.id, "stall": None}
        if wanted.remedy == "burn-in":
            changes |= {"burn_in_due": None, "burn_in_failed": None if attempt.done else attempt}
        elif begun:
            changes["unfinished"] = None if booted else attempt
            if can_carry_out(node, "burn-in"):
                changes["burn_in_due"] = f"it follows the node's {wanted.remedy}"
        changes["attempts"] = (*self.current.attempts, attempt.model_copy(update={"output": ""}))
        self._write(self.current.model_copy(update=changes), result.event.id)

    def stall(self, request: OpenCondition[repairs.RepairRequest], reason: str, cause: str) -> None:
        stall = repairs.RepairStall(
            remedy=request.payload.remedy,
            request=request.event.id,
            at=self._run.now,
            reason=reason[: repairs.LONGEST_TEXT],
        )
        self._write(self.current.model_copy(update={"stall": stall}), cause)

    def _write(self, history: repairs.RepairHistory, cause: str | None) -> None:
        draft = repairs.REPAIR_RECORDED.draft(
            history, node=self._node.name, condition="repair/history", cause=cause
        )
        old = self.record.event.condition if self.record else None
        if self.record and old != draft.condition:
            self._run.end(self.record, "it is not this controller's record")
        else:
            self._run.put(draft, replacing=self.record)


def _is_charged(attempt: repairs.RepairAttempt) -> bool:
    return attempt.remedy in BOOTS and attempt.asked is None

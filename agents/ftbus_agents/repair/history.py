"""What a reset group's past limits: its chips' budgets, its cool-down, and a reset given up.

All of it is kept in one RESET_RECORDED condition for each group. Each reset is a *charge* against
the chips whose faults called for it. A charge is *spared* if a job was to blame for the fault.
"""

import functools
from collections.abc import Iterable

from ftbus import catalog
from ftbus_agents.fleet.resets import same_chip
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.nodeview import ChipFault, NodeView, ResetGroup
from ftbus_agents.repair.reconcile import Deferral, RepairPass

resets = catalog.resets

_MOST_SPARED = 64  # keeps an event far below its limit


class GroupHistory:
    """Reads and writes one group's record. `current` is the record as it stands at this time."""

    def __init__(self, view: NodeView, group: ResetGroup, run: RepairPass) -> None:
        self._view, self._group, self._run = view, group, run
        self._as_recorded = group.history.payload if group.history else None
        self.newly_blamed = self._unrecorded_blames() if run.act else []
        self.current = self._up_to_date(self._as_recorded or _no_history(group.devices))

    def _unrecorded_blames(self) -> list[resets.Charge]:
        """Make a spared charge for each open fault that a job is to blame for.

        The agent counts such a fault as a repeat of its code, whether or not a reset follows. The
        charge is the note that the agent's count is too high, and must isolate no chip.
        """
        view, recorded = self._view, self._as_recorded.charges if self._as_recorded else ()
        ours = (each for each in view.faults if each.device in self._group.devices)
        blamed = [each for each in ours if self._run.job_is_to_blame(each.target)][
            : _MOST_SPARED // 2
        ]
        if not blamed:
            return []
        spared = [each for each in _still_counting(recorded, self._run) if each.spared]
        return [
            resets.Charge(
                fault=each.target,
                at=max(self._run.now, each.target.since),
                mended=True,
                spared=True,
            )
            for each in blamed
            if not each.is_among([old.fault for old in spared if old.at >= each.target.since])
        ]

    def _up_to_date(self, history: resets.ResetHistory) -> resets.ResetHistory:
        charges = _still_counting((*history.charges, *self.newly_blamed), self._run)
        stall = history.stall
        if stall and not self._group.request:
            lasts = any(each.is_among(stall.faults) for each in self._group.faults)
            stall = stall if lasts else None
        devices = history.devices or self._group.devices
        if (devices, charges, stall) == (history.devices, history.charges, history.stall):
            return history
        return history.model_copy(update={"devices": devices, "charges": charges, "stall": stall})

    def cool_down(self) -> Deferral | None:
        settings, stall, ended = self._run.settings, self.current.stall, self.current.ended
        if ended is not None and not self._run.reached(until := ended + settings.cool_down_s):
            return Deferral("cool-down", "the group has just been reset", until)
        pause_s = max(settings.cool_down_s, settings.retry_s)
        if stall and not self._run.reached(until := stall.at + pause_s):
            return Deferral("stalled", stall.reason, until)
        return None

    def count(
        self, order: OpenCondition[resets.ResetOrder], result: OpenCondition[resets.ResetResult]
    ) -> None:
        """Charge the chips that were reset for their own faults, and not their neighbours."""
        at, done = result.stored_at, resets.RESET_DONE.matches(result.event)
        left = [] if done else self._view.faults
        charges = [
            resets.Charge(fault=fault, at=at, mended=not any(f.is_among([fault]) for f in left))
            for fault in order.payload.faults
        ]
        # A chip pays once however many faults it had, and for the one that counts the most.
        judged = _still_counting(charges, self._run)
        in_order = sorted(judged, key=lambda each: (not each.spared, not each.mended))
        by_chip = {each.fault.device: each for each in in_order}
        history = resets.ResetHistory(
            devices=order.payload.devices,
            charges=_still_counting([*self.current.charges, *by_chip.values()], self._run),
            order=order.event.id,
            ended=at,
        )
        self._write(history, result.event.id)

    def stall(self, request: OpenCondition[resets.ResetRequest], reason: str, cause: str) -> None:
        """Record that a request is given up. The next pass withdraws it, and pages."""
        stall = resets.Stall(
            request=request.event.id,
            at=self._run.now,
            reason=reason,
            faults=request.payload.faults,
        )
        update = {"devices": request.payload.devices, "stall": stall}
        self._write(self.current.model_copy(update=update), cause)

    def record_blames(self) -> None:
        self._write(self.current, None)

    def tidy(self) -> None:
        """Drop what has lapsed from the record, and close it once it is empty."""
        if not (opened := self._group.history):
            return
        if not (self.current.charges or self.current.stall or self.cool_down()):
            self._run.end(opened, "nothing in it counts any more")
        elif self.current != self._as_recorded:
            self._write(self.current, opened.event.id)

    def _write(self, history: resets.ResetHistory, cause: str | None) -> None:
        node, condition = self._view.name, f"history/{self._group.name}"
        draft = resets.RESET_RECORDED.draft(history, node=node, condition=condition, cause=cause)
        self._run.put(draft, replacing=self._group.history)


@functools.lru_cache(maxsize=64)
def _no_history(devices: tuple[int, ...]) -> resets.ResetHistory:
    return resets.ResetHistory(devices=devices)


def budget_is_spent(view: NodeView, fault: ChipFault, run: RepairPass) -> bool:
    own = (each for each in view.charges if same_chip(each.fault, fault.target))
    charges = [each for each in _still_counting(own, run) if not each.spared]
    if run.job_is_to_blame(fault.target):  # only resets that failed to mend this very fault
        charges = [each for each in charges if not each.mended and each.at > fault.target.since]
    return len(charges) >= run.settings.budget


def _still_counting(charges: Iterable[resets.Charge], run: RepairPass) -> tuple[resets.Charge, ...]:
    """Keep the charges within the window. Of spared ones, keep each chip and code's last."""
    counted, spared = [], {}
    for each in charges:
        if run.reached(each.at + run.settings.budget_window_s):
            continue
        # A failed reset always counts, or a blamed job's broken chip would be reset without end.
        if each.spared or (each.mended and run.job_is_to_blame(each.fault)):
            spared[each.fault.device, each.fault.code] = each.model_copy(update={"spared": True})
        else:
            counted.append(each)
    latest = sorted(spared.values(), key=lambda each: each.at)[-_MOST_SPARED:]
    return (*latest, *counted)

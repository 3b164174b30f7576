"""A group's RESET_RECORDED condition: its chips' budgets, its cool-down, and a stall."""

from collections.abc import Iterable

from ftbus import catalog
from ftbus_agents.fleet.resets import same_chip
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.blame import Blames
from ftbus_agents.repair.nodeview import Group, NodeView, Symptom
from ftbus_agents.repair.turn import Turn, Wait, stored

resets = catalog.resets

_MOST_SPARED = 64  # keeps an event far below its limit


class History:
    def __init__(self, view: NodeView, group: Group, blames: Blames, turn: Turn) -> None:
        self._view, self._group, self._blames, self._turn = view, group, blames, turn
        self._as_recorded = group.history.payload if group.history else None
        self.newly_blamed = self._unrecorded_blames() if turn.act else []
        self.current = self._up_to_date(self._as_recorded or resets.ResetHistory(devices=()))

    def _unrecorded_blames(self) -> list[catalog.resets.Charge]:
        """The agent counts a blamed job's faults as repeats, whether or not a reset follows."""
        view, recorded = self._view, self._as_recorded.charges if self._as_recorded else ()
        spared = [each for each in _standing(recorded, self._blames, self._turn) if each.spared]
        ours = (each for each in view.symptoms if each.device in self._group.devices)
        blamed = [each for each in ours if self._blames.covers(each.target)][: _MOST_SPARED // 2]
        return [
            resets.Charge(
                fault=each.target,
                at=max(self._turn.now, each.target.since),
                mended=True,
                spared=True,
            )
            for each in blamed
            if not each.is_among([old.fault for old in spared if old.at >= each.target.since])
        ]

    def _up_to_date(self, history: catalog.resets.ResetHistory) -> catalog.resets.ResetHistory:
        charges = _standing((*history.charges, *self.newly_blamed), self._blames, self._turn)
        stall = history.stall
        if stall and not self._group.request:
            lasts = any(each.is_among(stall.faults) for each in self._group.symptoms)
            stall = stall if lasts else None
        devices = history.devices or self._group.devices
        return history.model_copy(update={"devices": devices, "charges": charges, "stall": stall})

    def cool_down(self) -> Wait | None:
        settings, stall, ended = self._turn.settings, self.current.stall, self.current.ended
        if ended is not None and not self._turn.reached(until := ended + settings.cool_down_s):
            return Wait("cool-down", "the group has just been reset", until)
        pause_s = max(settings.cool_down_s, settings.retry_s)
        if stall and not self._turn.reached(until := stall.at + pause_s):
            return Wait("stalled", stall.reason, until)
        return None

    def count(
        self,
        order: OpenCondition[catalog.resets.ResetOrder],
        result: OpenCondition[catalog.resets.ResetResult],
    ) -> None:
        """Charges the chips that were reset for their own faults, and not their neighbours."""
        at, done = stored(result), resets.RESET_DONE.matches(result.event)
        left = [] if done else self._view.symptoms
        charges = [
            resets.Charge(fault=fault, at=at, mended=not any(s.is_among([fault]) for s in left))
            for fault in order.payload.faults
        ]
        # A chip pays once however many faults it had, and for the one that counts the most.
        judged = _standing(charges, self._blames, self._turn)
        in_order = sorted(judged, key=lambda each: (not each.spared, not each.mended))
        by_chip = {each.fault.device: each for each in in_order}
        history = resets.ResetHistory(
            devices=order.payload.devices,
            charges=_standing([*self.current.charges, *by_chip.values()], self._blames, self._turn),
            order=order.event.id,
            ended=at,
        )
        self._write(history, result.event.id)

    def stall(
        self, request: OpenCondition[catalog.resets.ResetRequest], reason: str, cause: str
    ) -> None:
        stall = resets.Stall(
            request=request.event.id,
            at=self._turn.now,
            reason=reason,
            faults=request.payload.faults,
        )
        update = {"devices": request.payload.devices, "stall": stall}
        self._write(self.current.model_copy(update=update), cause)

    def record_blames(self) -> None:
        self._write(self.current, None)

    def tidy(self) -> None:
        if not (opened := self._group.history):
            return
        if not (self.current.charges or self.current.stall or self.cool_down()):
            self._turn.close(opened, "nothing in it counts any more")
        elif self.current != self._as_recorded:
            self._write(self.current, opened.event.id)

    def _write(self, history: catalog.resets.ResetHistory, cause: str | None) -> None:
        self._turn.put(
            resets.RESET_RECORDED,
            history,
            self._view.name,
            f"history/{self._group.name}",
            cause=cause,
            replacing=self._group.history,
        )


def budget_is_spent(view: NodeView, symptom: Symptom, blames: Blames, turn: Turn) -> bool:
    own = (each for each in view.charges if same_chip(each.fault, symptom.target))
    charges = [each for each in _standing(own, blames, turn) if not each.spared]
    if blames.covers(symptom.target):  # only resets that failed to mend this very fault
        charges = [each for each in charges if not each.mended and each.at > symptom.target.since]
    return len(charges) >= turn.settings.budget


def _standing(
    charges: Iterable[catalog.resets.Charge], blames: Blames, turn: Turn
) -> tuple[catalog.resets.Charge, ...]:
    """Those within the window. Of the spared ones, the last of each chip and code is enough."""
    counted, spared = [], {}
    for each in charges:
        if turn.reached(each.at + turn.settings.budget_window_s):
            continue
        # A failed reset always counts, or a blamed job's broken chip would be reset without end.
        if each.spared or (each.mended and blames.covers(each.fault)):
            spared[each.fault.device, each.fault.code] = each.model_copy(update={"spared": True})
        else:
            counted.append(each)
    latest = sorted(spared.values(), key=lambda each: each.at)[-_MOST_SPARED:]
    return (*latest, *counted)

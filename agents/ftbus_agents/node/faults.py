"""Turns the node's faults into conditions: one for each attempt that is hit, or one for none."""

from collections.abc import Callable
from datetime import datetime

from ftbus.events.catalog import Note
from ftbus.events.catalog.npu import (
    NPU_FAULT,
    NPU_FAULT_SUPERSEDED,
    NPU_RECOVERED,
    Chip,
    Fault,
    Recovery,
)
from ftbus.events.event import Draft, Event
from ftbus.wire.events import moment
from ftbus_agents.node.bindings import Bindings, Occupant, ids_of
from ftbus_agents.node.conditions import OwnConditions, condition_name
from ftbus_agents.npu.health import NodeHealth

FaultKey = tuple[int, str]


class FaultReporter:
    def __init__(self, health: NodeHealth, bindings: Bindings, conditions: OwnConditions) -> None:
        # Called with each NPU_FAULT that names a job, before it is on any disk: the short cut.
        self.on_hit: list[Callable[[Event], None]] = []
        self._health = health
        self._bindings = bindings
        self._conditions = conditions
        self._open: dict[FaultKey, dict[str | None, Event]] = {}  # by condition
        for event in conditions.of(NPU_FAULT):
            self._open.setdefault(_key_of(event), {})[event.condition] = event
        # Conditions whose job has left the chip. If it comes back, it must be told afresh.
        self._vacated: set[str | None] = set()
        bindings.on_change.append(self._follow_bindings)
        conditions.close_strays(NPU_FAULT, self._close_stray)
        conditions.restate_with(NPU_FAULT, self._restate)

    def hitting(self, job: str) -> list[Event]:
        """The open faults that name an attempt of the job which is still on their chip.

        The condition of a run that has left the chip stays open, and may bear the same name.
        """
        return [
            event
            for (device, _), opened in self._open.items()
            for event in opened.values()
            if event.job == job
            and any((job, event.attempt) == (on.job, on.attempt) for on in self._occupants(device))
        ]

    def _occupants(self, device: int) -> list[Occupant]:
        chip = self._chip(device)
        return self._bindings.on(*(ids_of(chip) if chip else [device]))

    def _chip(self, device: int) -> Chip | None:
        return next((chip for chip in self._health.chips if chip.device == device), None)

    def report(self, change: Fault | Recovery) -> None:
        if isinstance(change, Fault):
            # A new fault dates from the driver's callback. News of an old one dates from now.
            new = (change.device, change.code) not in self._open
            self._publish(change, moment(change.last) if new and change.last else None)
            return
        for event in self._open.pop((change.device, change.code), {}).values():
            self._close(NPU_RECOVERED.closing(event, change))

    def _follow_bindings(self) -> None:
        for fault in self._health.faults.values():
            self._publish(fault, None)

    def _restate(self, event: Event) -> None:
        """For those who are on the chip now. Naming a job that has left could end its next run."""
        if fault := self._health.faults.get(_key_of(event)):
            self._publish(fault, event.time if event.job is None else None, afresh=True)
        else:
            del self._open[_key_of(event)][event.condition]
            self._close(NPU_FAULT_SUPERSEDED.closing(event, Note()))

    def _publish(self, fault: Fault, time: datetime | None, *, afresh: bool = False) -> None:
        opened = self._open.setdefault((fault.device, fault.code), {})
        drafts = [_draft(fault, occupant, time) for occupant in self._occupants(fault.device)]
        if not drafts:
            idle = _draft(fault, None, time)
            # An ended attempt's condition carries the fault on, until there is news to tell.
            if not afresh and any(event.payload == idle.payload for event in opened.values()):
                self._vacated |= opened.keys() - {idle.condition}
                return
            drafts = [idle]
        for draft in drafts:
            known = None if afresh else opened.get(draft.condition)
            if known and _says_the_same(known, draft) and draft.condition not in self._vacated:
                continue
            self._vacated.discard(draft.condition)
            event = opened[draft.condition] = self._conditions.publish(draft)
            for tell in self.on_hit if event.job is not None else ():
                tell(event)
        for condition in opened.keys() - {draft.condition for draft in drafts}:
            self._close(NPU_FAULT_SUPERSEDED.closing(opened.pop(condition), Note()))

    def _close(self, draft: Draft) -> None:
        self._vacated.discard(draft.condition)
        self._conditions.publish(draft)

    def _close_stray(self, event: Event) -> Draft | None:
        """Closes a fault that the bus has from an earlier run, but only on a reading's word."""
        fault = NPU_FAULT.read(event)
        if fault is None or event.role != "agent":
            return None
        if (fault.device, fault.code) in self._health.faults:
            return NPU_FAULT_SUPERSEDED.closing(event, Note())
        chip = self._chip(fault.device)
        if not self._health.all_read or chip is None or fault.device in self._health.probe_failures:
            return None
        swapped = None not in (fault.die_id, chip.die_id) and fault.die_id != chip.die_id
        recovery = Recovery(
            device=fault.device, code=fault.code, reason="replaced" if swapped else "cleared"
        )
        return NPU_RECOVERED.closing(event, recovery)


def _key_of(event: Event) -> FaultKey:
    return event.payload["device"], event.payload["code"]


def _draft(fault: Fault, hit: Occupant | None, time: datetime | None) -> Draft:
    condition = f"fault/{fault.device}/{fault.code}"
    if hit is None:
        return NPU_FAULT.draft(fault, severity=fault.level.severity, condition=condition, time=time)
    return NPU_FAULT.draft(
        fault,
        severity=fault.level.severity,
        job=hit.job,
        attempt=hit.attempt,
        ranks=hit.ranks,
        owner=hit.owner,
        condition=condition_name(condition, hit.job, hit.attempt or ""),
        time=time,
    )


def _says_the_same(event: Event, draft: Draft) -> bool:
    return (event.payload, event.ranks, event.owner) == (draft.payload, draft.ranks, draft.owner)

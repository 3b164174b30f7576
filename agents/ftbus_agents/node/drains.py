"""Tells an operator who drains this node which processes still have its chips open.

The bus knows of a job only if a scheduler or `ftbus run` has announced it. The driver knows of
every process, so a drain waits for this list too.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftbus import Draft, Event
from ftbus.events.catalog import Note, operators, resets, scheduling
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.holders import ChipHolders
from ftbus_agents.npu.health import NodeHealth

_CONDITION = "holders"
_MOST_HOLDERS = 64


@dataclass(eq=False)
class DrainWitness:
    """Keeps HOLDERS_LISTED open and up to date, for as long as the node has a drain."""

    bus: BusView
    conditions: OwnConditions
    holders: ChipHolders
    health: NodeHealth

    def update(self) -> None:
        if not self.bus.watch.current:
            return
        listed = next(iter(self.conditions.of(operators.HOLDERS_LISTED)), None)
        if any(hold.drain for _, hold in self.bus.open(scheduling.NODE_HELD)):
            draft = operators.HOLDERS_LISTED.draft(self._list(), condition=_CONDITION)
            if listed is None or listed.payload != draft.payload:
                self.conditions.publish(draft)
        elif listed:
            self.conditions.publish(_closing())

    def close_stray(self, event: Event) -> Draft | None:
        return _closing() if operators.HOLDERS_LISTED.matches(event) else None

    def _list(self) -> operators.HolderList:
        if self.health.in_maintenance:
            return operators.HolderList(reason="the agent has let go of the driver")
        found = [
            resets.Holder(device=device, pid=each.key[0], command=_program(each.key[0]))
            for device, each in self.holders
            if each.is_alive()
        ]
        reason = self.holders.obstacle or "it has not read every chip yet" * (
            not self.health.all_read
        )
        return operators.HolderList(holders=tuple(found[:_MOST_HOLDERS]), reason=reason)


def _closing() -> Draft:
    return operators.HOLDERS_UNLISTED.draft(Note(), condition=_CONDITION, closes=True)


def _program(pid: int) -> str:
    """Return the program's name. Its arguments could hold a secret, and reading them can hang."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return ""

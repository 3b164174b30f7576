"""Pages an operator when an ended rank's processes survive SIGKILL, until they are gone.

Such a process is usually stuck in the driver, and still holds its chip.
"""

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from ftbus.client.spool import Spool
from ftbus.events.catalog import Note
from ftbus.events.catalog.bus import INCIDENT_CLOSED, OPERATOR_NEEDED, UNKILLABLE_PREFIX, Page
from ftbus.workload import processes
from ftbus_agents.node.bindings import ListChips
from ftbus_agents.node.conditions import OwnConditions

_NOTE = "unkillable"
_POLL_S = 0.5


class _ProcessId(NamedTuple):
    pid: int
    started: int  # tells it from a later process with the same pid


@dataclass(frozen=True, slots=True)
class _StuckRank:
    """The processes of one rank that the agent has sent SIGKILL."""

    job: str
    devices: Sequence[int]
    processes: list[_ProcessId]

    def survivors(self) -> list[int]:
        return [each.pid for each in self.processes if processes.look_up(each.pid, each.started)]


@dataclass(eq=False)
class UnkillableWatch:
    """Holds the ranks that have an open page, by the page's condition. It keeps them in a note."""

    spool: Spool
    conditions: OwnConditions
    list_chips: ListChips

    def __post_init__(self) -> None:
        self._stuck = msgspec.convert(self.spool.recall(_NOTE) or {}, dict[str, _StuckRank])

    def examine(self, wrapper: int, job: str, devices: Sequence[int]) -> None:
        """Check a wrapper's claim that processes below it cannot be killed.

        Any user can claim that, so only a process that survives the agent's own SIGKILL counts.
        """
        owner = processes.user_of(wrapper)
        # The process tree cannot be torn down meanwhile, since the wrapper waits for our reply.
        below = filter(None, map(processes.look_up, processes.descendants(wrapper)))
        found = [_ProcessId(p.pid, p.started) for p in below if processes.user_of(p.pid) == owner]
        for process in found:
            processes.send(process.pid, signal.SIGKILL)
        condition, rank = f"{UNKILLABLE_PREFIX}{wrapper}", _StuckRank(job, devices, found)
        asyncio.get_running_loop().call_later(_POLL_S, self._page_if_alive, condition, rank)

    def _page_if_alive(self, condition: str, rank: _StuckRank) -> None:
        if not (pids := rank.survivors()):
            return
        self._stuck[condition] = rank
        self.spool.remember(_NOTE, msgspec.to_builtins(self._stuck))
        page = Page(
            reason=f"processes of job {rank.job} survive SIGKILL: {', '.join(map(str, pids))}",
            remedy=f"read /proc/{pids[0]}/stack; if it is stuck in the driver, reboot the node",
            devices=rank.devices or [chip.device for chip in self.list_chips()],
        )
        self.conditions.publish(OPERATOR_NEEDED.draft(page, condition=condition))

    async def run(self) -> None:
        """Close each page when its processes have gone."""
        while True:
            for page in self.conditions.of(OPERATOR_NEEDED) if self._stuck else ():
                if page.condition in self._stuck and not self._stuck[page.condition].survivors():
                    del self._stuck[page.condition]
                    self.spool.remember(_NOTE, msgspec.to_builtins(self._stuck) or None)
                    gone = Note(reason="the processes are gone")
                    self.conditions.publish(INCIDENT_CLOSED.closing(page, gone))
            await asyncio.sleep(_POLL_S)

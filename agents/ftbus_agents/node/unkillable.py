"""Pages for the processes of an ended rank that SIGKILL does not remove, until they are gone."""

import asyncio
import signal
from collections.abc import Sequence
from typing import Any

from ftbus.events.catalog import Note
from ftbus.events.catalog.bus import INCIDENT_CLOSED, OPERATOR_NEEDED, UNKILLABLE_PREFIX, Page
from ftbus.workload import processes
from ftbus_agents.node.node import Node

_NOTE = "unkillable"
_LOOK_S = 0.5


class Unkillable:
    def __init__(self, node: Node) -> None:
        self._node = node
        # By condition: the job, its chips, and the pid and start of each process.
        self._cases = node.spool.recall(_NOTE) or {}

    def examine(self, wrapper: int, job: str, devices: Sequence[int]) -> None:
        """A wrapper says so; but any user may, and only what survives the agent's kill counts."""
        owner = processes.user_of(wrapper)
        # The tree stands still: the wrapper waits for our reply, and its keeper for the wrapper.
        below = filter(None, map(processes.look_up, processes.descendants(wrapper)))
        found = [each for each in below if processes.user_of(each.pid) == owner]
        for process in found:
            processes.send(process.pid, signal.SIGKILL)
        if found:
            survivors = [[each.pid, each.started] for each in found]
            case = {"job": job, "devices": list(devices), "processes": survivors}
            asyncio.get_running_loop().call_later(
                _LOOK_S, self._open, f"{UNKILLABLE_PREFIX}{wrapper}", case
            )

    def _open(self, condition: str, case: dict[str, Any]) -> None:
        if not (pids := _alive(case)):
            return
        self._cases[condition] = case
        self._node.spool.remember(_NOTE, self._cases)
        page = Page(
            reason=f"processes of job {case['job']} survive SIGKILL: {', '.join(map(str, pids))}",
            remedy=f"read /proc/{pids[0]}/stack; if it is stuck in the driver, reboot the node",
            devices=case["devices"] or [chip.device for chip in self._node.chips.health.chips],
        )
        self._node.conditions.publish(OPERATOR_NEEDED.draft(page, condition=condition))

    async def run(self) -> None:
        while True:
            for event in self._node.conditions.of(OPERATOR_NEEDED) if self._cases else ():
                if (case := self._cases.get(event.condition)) and not _alive(case):
                    del self._cases[event.condition]
                    self._node.spool.remember(_NOTE, self._cases or None)
                    gone = Note(reason="the processes are gone")
                    self._node.conditions.publish(INCIDENT_CLOSED.closing(event, gone))
            await asyncio.sleep(_LOOK_S)


def _alive(case: dict[str, Any]) -> list[int]:
    return [pid for pid, started in case["processes"] if processes.look_up(pid, started)]

"""Holds a node that its cluster manager reboots, until its agent has read the chips again.

Slurm returns a node to service the moment that slurmd is back, whether or not the agent is. The
hold for a silent agent comes too late if the node boots within the broker's time-out, and ends too
early: an agent that returns is first seen with the inventory that it had before.
"""

from collections.abc import Iterable

from ftbus import catalog
from ftbus_agents.fleet.indexes import FamilyIndex, set_member
from ftbus_agents.fleet.names import REBOOT_HOLD
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

_HOLDS = FamilyIndex(scheduling.NODE_HELD, REBOOT_HOLD)
_NOTICE_SILENCE_S = 60.0  # well over the broker's default --client-timeout
_FIRST_REPORT_S = 5.0  # by then, an agent that has not read its chips has said so


class RebootHolds:
    """Keeps a NODE_HELD open for each reboot.

    It remembers the nodes whose agent has been silent during the reboot, and since when each node
    has been back with an agent that seems alive. A new scheduler only waits longer.
    """

    def __init__(self) -> None:
        self._rebooting: set[str] = set()
        self._were_silent: set[str] = set()
        self._back_since: dict[str, float] = {}

    def reconcile(self, run: SchedulerPass, changed: Iterable[str]) -> None:
        rebooting, current = self._rebooting, _HOLDS.of(run.fleet)
        for name in changed:
            set_member(rebooting, name, (host := run.cluster.hosts.get(name)) and host.rebooting)
        if not (rebooting or current or self._were_silent or self._back_since):
            return
        nodes = {
            name
            for name in rebooting | {each.event.node or "" for each in current}
            if name in run.cluster.hosts and run.acts_on(name) and run.fleet.node(name).outline
        }
        silent = {name for name in nodes if run.fleet.nodes[name].lost}
        self._were_silent = (self._were_silent & nodes) | silent
        back = nodes - rebooting - silent
        self._back_since = {name: self._back_since.get(name, run.now) for name in back}
        hold = scheduling.Hold(reason="its chips are not verified since the reboot")
        wanted = [
            scheduling.NODE_HELD.draft(hold, node=name, condition=REBOOT_HOLD.name())
            for name in sorted(nodes)
            if name not in back or not self._has_reported(run, name)
        ]
        run.keep_open(current, wanted, scheduling.NODE_RELEASED)

    def _has_reported(self, run: SchedulerPass, node: str) -> bool:
        """Whether what the bus says of the node is from after the reboot."""
        wait_s = _FIRST_REPORT_S if node in self._were_silent else _NOTICE_SILENCE_S
        return run.reached(self._back_since[node] + wait_s)

"""Reads sinfo's rows, and tells our own drains from those of administrators."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ftbus_agents.scheduler.core.cluster import Host
from ftbus_agents.scheduler.slurm import gres

FIELDS = ("NodeList", "StateComplete", "Gres", "Reason")

# Slurm adds its own remarks to a reason, after " : ".
_OUR_REASON = re.compile(
    r"(ftbus: (.*) \[[0-9a-f]{4}\])(?: : (?:[Rr]eboot (?:issued|requested)|Not responding))*"
)
_OUT_OF_SERVICE = frozenset({"drain", "down", "fail"})
_REBOOTING = frozenset({"reboot_requested", "reboot_issued"})
_POWER_SAVING = frozenset({"power_down", "powering_down", "powered_down", "powering_up"})
_REASON_CHARS = 500
_UNREACHABLE_S = 15.0


def drain_reason(reason: str) -> str:
    """Return the Reason that marks a drain as ours.

    It ends in a checksum, so the drain becomes an administrator's once they add a word to it.
    """
    return f"ftbus: {reason} [{zlib.crc32(reason.encode()) & 0xFFFF:04x}]"


@dataclass(frozen=True, slots=True)
class SlurmNode:
    """A node as sinfo shows it."""

    states: frozenset[str]  # the base state and its flags
    gres_count: int
    reason: str
    unreachable: bool = False  # set by `NotRespondingTimer`

    @property
    def power_saving(self) -> bool:
        """Whether Slurm's power saving has the node switched off, or is switching it.

        Such a node is hidden from the scheduler. Its agent is silent by design, and a drain would
        keep Slurm from ever waking it.
        """
        return bool(self.states & _POWER_SAVING) and not self.states & _OUT_OF_SERVICE

    @property
    def host(self) -> Host:
        """The node as the scheduler's core sees it: in service, or held by us or by others."""
        down = "down" in self.states or self.unreachable
        if not self.states & _OUT_OF_SERVICE:
            return Host(down=down)
        match = _OUR_REASON.fullmatch(self.reason)
        only_down = self.states & _OUT_OF_SERVICE == {"down"}  # our own hold is always a drain
        if not match or match[1] != drain_reason(match[2]) or only_down:
            foreign = self.reason[:_REASON_CHARS] or "no reason given"
        elif others := self.states & {"fail", "power_down", *_REBOOTING}:
            # These keep our reason, but a resume would call them off.
            foreign = f"Slurm has it as {'+'.join(sorted(others))}"
        else:
            return Host(held=match[2], down=down)
        return Host(foreign=foreign, exclusive=True, down=down)


def read_nodes(rows: Iterable[Sequence[str]], gres_name: str) -> dict[str, SlurmNode]:
    """Parse sinfo's rows. A node has a row for each of its partitions, and the last one counts."""
    return {
        name: SlurmNode(frozenset(state.lower().split("+")), gres.count(listed, gres_name), reason)
        for name, state, listed, reason in rows
    }


class NotRespondingTimer:
    """Remembers since when each node has had Slurm's NOT_RESPONDING flag.

    A resume also sets the flag, until the node's next ping. So only a flag that lasts may confirm
    that a node is gone, which ends its jobs.
    """

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def apply(self, nodes: Mapping[str, SlurmNode], now: float) -> dict[str, SlurmNode]:
        """Return the nodes, with `unreachable` set on those whose flag has lasted."""
        silent = (name for name, node in nodes.items() if "not_responding" in node.states)
        self._since = {name: self._since.get(name, now) for name in silent}
        lasting = (name for name, since in self._since.items() if now - since >= _UNREACHABLE_S)
        return {**nodes, **{name: replace(nodes[name], unreachable=True) for name in lasting}}

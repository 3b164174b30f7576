"""Nodes as sinfo shows them, and whose drain each one is."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ftbus_agents.scheduler.core.cluster import Host
from ftbus_agents.scheduler.slurm import gres

FIELDS = ("NodeList", "StateComplete", "Gres", "Reason")

# Slurm adds its own remarks to a reason, after " : ".
_SIGNED = re.compile(
    r"(ftbus: (.*) \[[0-9a-f]{4}\])(?: : (?:[Rr]eboot (?:issued|requested)|Not responding))*"
)
_BARRED = frozenset({"drain", "down", "fail"})
_REBOOTING = frozenset({"reboot_requested", "reboot_issued"})
_POWER_SAVING = frozenset({"power_down", "powering_down", "powered_down", "powering_up"})
_REASON_CHARS = 500
_UNREACHABLE_S = 15.0


def signed(reason: str) -> str:
    """With a check sum, so that a reason becomes a person's once they add a word to it."""
    return f"ftbus: {reason} [{zlib.crc32(reason.encode()) & 0xFFFF:04x}]"


@dataclass(frozen=True, slots=True)
class Node:
    states: frozenset[str]  # the base state and its flags
    gres_count: int
    reason: str
    unreachable: bool = False  # as `Silences` judges it

    @property
    def asleep(self) -> bool:
        """Its agent is silent by design, and a drain would keep Slurm from ever waking it."""
        return bool(self.states & _POWER_SAVING) and not self.states & _BARRED

    @property
    def host(self) -> Host:
        down = "down" in self.states or self.unreachable
        if not self.states & _BARRED:
            return Host(down=down)
        match = _SIGNED.fullmatch(self.reason)
        if not match or match[1] != signed(match[2]) or self.states & _BARRED == {"down"}:
            foreign = self.reason[:_REASON_CHARS] or "no reason given"
        elif others := self.states & {"fail", "power_down", *_REBOOTING}:
            # These keep our reason, but a resume would call them off.
            foreign = f"Slurm has it as {'+'.join(sorted(others))}"
        else:
            return Host(held=match[2], down=down)
        return Host(foreign=foreign, exclusive=True, down=down)


def read_nodes(rows: Iterable[Sequence[str]], gres_name: str) -> dict[str, Node]:
    """A node has a row for each of its partitions."""
    return {
        name: Node(frozenset(state.lower().split("+")), gres.count(listed, gres_name), reason)
        for name, state, listed, reason in rows
    }


class Silences:
    """A resume also marks a node as not responding, until its next ping. Only a mark that lasts
    may be the witness that ends a job."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def judge(self, nodes: Mapping[str, Node], now: float) -> dict[str, Node]:
        silent = (name for name, node in nodes.items() if "not_responding" in node.states)
        self._since = {name: self._since.get(name, now) for name in silent}
        lasting = (name for name, since in self._since.items() if now - since >= _UNREACHABLE_S)
        return {**nodes, **{name: replace(nodes[name], unreachable=True) for name in lasting}}

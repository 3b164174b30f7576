"""Reads sinfo's rows, tells our own holds from those of others, and says how to change them.

A hold is a DRAIN with our reason. In two cases it is a FAIL, which keeps new jobs off too:

- The site has an Epilog. Slurm records its failure by draining the node, and so records nothing on
  a node that is drained already. On a node in FAIL, the DRAIN flag appears.
- The node is in a reboot that has a next state, as with ASAP or nextstate=RESUME. Slurm clears
  DRAIN when such a node is back, but not FAIL.
"""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ftbus_agents.scheduler.core.cluster import Host
from ftbus_agents.scheduler.slurm import gres

FIELDS = ("NodeList", "StateComplete", "Gres", "Reason")

Update = tuple[str, ...]  # the arguments of `scontrol update`, after the node's name. Empty: none

# Slurm adds its own remarks to a reason, after " : ". "reboot complete" is not among these: it
# marks a node that an administrator has asked to stay down.
_OUR_REASON = re.compile(
    r"(ftbus: (.*) \[[0-9a-f]{4}\])"
    r"((?: : (?:[Rr]eboot (?:issued|requested|timed out)|Not responding))*)"
)
_EPILOG_FAILED = "Epilog error or failed health check"
_OUT_OF_SERVICE = frozenset({"drain", "down", "fail"})
_NOT_TO_RESUME = frozenset({"fail", "power_down", "reboot_requested", "invalid_reg"})
_POWER_SAVING = frozenset({"power_down", "powering_down", "powered_down", "powering_up"})
_REASON_CHARS = 500
_UNREACHABLE_S = 15.0


def drain_reason(reason: str, *, fail: bool = False) -> str:
    """Return the Reason that marks a DRAIN, or a FAIL, as ours.

    It ends in a checksum, so the hold becomes an administrator's once they add a word to it. A FAIL
    has the inverse sum. That shows when a health check has drained the node, but kept the reason.
    """
    checksum = zlib.crc32(reason.encode()) ^ (0xFFFF if fail else 0)
    return f"ftbus: {reason} [{checksum & 0xFFFF:04x}]"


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
    def busy(self) -> bool:
        return bool(self.states & {"allocated", "mixed"})

    @property
    def rebooting(self) -> bool:
        return "reboot_issued" in self.states

    @property
    def our_reason(self) -> str | None:
        """The reason of our hold, as `HoldNode` gave it, if the node has one."""
        match = _OUR_REASON.fullmatch(self.reason)
        if not match or match[1] not in (drain_reason(match[2]), drain_reason(match[2], fail=True)):
            return None
        # We never set a node down. But in Slurm 22.05, a reboot that times out clears DRAIN.
        timed_out = "down" in self.states and "timed out" in match[3]
        return match[2] if timed_out or self.states & {"drain", "fail"} else None

    @property
    def held_as_fail(self) -> bool:
        """Whether we wrote our hold as a FAIL, whatever has become of it."""
        ours = self.our_reason
        return ours is not None and self.reason.startswith(drain_reason(ours, fail=True))

    @property
    def drained_under_hold(self) -> bool:
        """Whether Slurm or a health check has drained the node since we set it to FAIL."""
        return self.held_as_fail and "drain" in self.states

    @property
    def reason_erased(self) -> bool:
        """Whether `scontrol cancel_reboot` has undone an ASAP reboot of a node in FAIL.

        Slurm then erases the reason, and starts jobs on the node although it still shows FAIL.
        """
        return self.states & _NOT_TO_RESUME == {"fail"} and self.reason == "none"

    @property
    def host(self) -> Host:
        """The node as the scheduler's core sees it: in service, or held by us or by others.

        A hold that has to be written again is given an empty reason, so that the core asks for it.
        """
        down, ours = "down" in self.states or self.unreachable, self.our_reason
        if not self.states & _OUT_OF_SERVICE:
            return Host(down=down)
        their_reason = self.reason[:_REASON_CHARS] or "no reason given"
        if self.rebooting:
            # Only `hold_update` can tell which kind of hold will last. Slurm's remark after the
            # checksum shows that it has not yet been asked.
            held = ours if ours is None or self.reason.endswith("]") else ""
            foreign = their_reason if ours is None else "Slurm has it as reboot_issued"
            return Host(held=held, foreign=foreign, down=down, rebooting=True)
        if ours is None:
            return Host(foreign=their_reason, exclusive=not self.reason_erased, down=down)
        if others := self.states & _NOT_TO_RESUME - ({"fail"} if self.held_as_fail else set()):
            # These keep our reason, but a resume would call them off, or be refused.
            foreign = f"Slurm has it as {'+'.join(sorted(others))}"
            return Host(foreign=foreign, exclusive=True, down=down)
        if self.drained_under_hold:
            return Host(held="", foreign=_EPILOG_FAILED, down=down)
        return Host(held=ours if self.states & {"drain", "fail"} else "", down=down)

    def hold_update(self, reason: str, *, has_epilog: bool, next_state: str | None) -> Update:
        """Return the update that holds the node. `next_state` is that of a reboot under way."""
        ours, as_fail = self.our_reason, f"Reason={drain_reason(reason, fail=True)}"
        if self.host.exclusive:
            return ()
        if next_state == "DOWN":
            return () if ours is None else (self._not_our_reason("rebooted with nextstate=DOWN"),)
        if self.reason_erased:
            return "State=FAIL", as_fail
        their_fail = "fail" in self.states and not self.held_as_fail
        if their_fail or (ours is None and "drain" in self.states and not next_state):
            return ()  # someone else's hold, which will outlast the reboot
        if next_state:
            return "State=FAIL", as_fail
        if self.drained_under_hold:
            return "State=DRAIN", self._not_our_reason(_EPILOG_FAILED)
        if self.host.held == reason:
            return ()
        if "fail" in self.states:
            return (as_fail,)  # State=FAIL would clear a DRAIN that has come since the reading
        if has_epilog:
            return "State=FAIL", as_fail
        return "State=DRAIN", f"Reason={drain_reason(reason)}"

    def release_update(self) -> Update:
        """Return the update that ends our hold, and nothing else."""
        if self.host.held is None or self.rebooting:
            return ()
        if self.drained_under_hold:
            return "State=DRAIN", self._not_our_reason(_EPILOG_FAILED)
        if self.states >= {"fail", "completing"}:
            return ()  # an Epilog is running, and a resume could overtake its failure
        return ("State=RESUME",)

    def _not_our_reason(self, why: str) -> str:
        """Word a Reason that leaves the node to an administrator."""
        return f"Reason={why}, while ftbus held it: {self.our_reason}"


def read_next_state(output: str) -> str | None:
    """Return the NextState in the output of `scontrol show node`, which only a reboot has."""
    before_free_text = re.split(r"^ +(?:Reason|Comment|Extra)=", output, flags=re.MULTILINE)[0]
    match = re.search(r"^ +NextState=([A-Z]+)", before_free_text, re.MULTILINE)
    return match[1] if match else None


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

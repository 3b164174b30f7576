"""The processes that the driver lists on each chip, and who each of them is.

A chip that has dropped lists nobody, just when its holders matter most. So a process is added as
soon as it is listed, and is removed only when it has ended, or when a chip that is known to have
been working did not list it.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ftbus.client.spool import Spool
from ftbus.errors import InvalidInput
from ftbus.wire.peers import user_name
from ftbus.workload import processes
from ftbus.workload.identity import WRAPPED, Overrides, identify

log = logging.getLogger(__name__)

ProcessKey = tuple[int, int]  # a pid, and the start time that tells it from a later process's

_NOTE = "holders"
_NOT_LISTED = "the agent cannot list the processes on the chips"
_NAMING_S = 1.0  # the longest that a fault waits for the environments of new holders
_LONGEST_ENVIRONMENT = 4 * 2**20


@dataclass(eq=False, slots=True)
class HoldingProcess:
    """A process that has a chip open. The kernel vouches for all but its `job` and `rank`."""

    lineage: list[ProcessKey]  # itself, and then its ancestors as they were when it was first seen
    user: str
    alias: str  # stands for its job, where that has no name or the name is not its to use
    job: str | None = None
    rank: int | None = None
    ending: bool = False  # it belonged to a bound rank that has made its final report
    has_own_rank: bool = False  # a launcher inside a wrapped command has given it its `rank`

    @property
    def key(self) -> ProcessKey:
        return self.lineage[0]

    def is_alive(self) -> bool:
        return processes.look_up(*self.key) is not None

    def read_name(self) -> None:
        """Take the job and rank from the process's environment, as `ftbus run` would."""
        try:
            variables = environment_of(self.key[0])
            identity = identify(variables, Overrides(), self.alias)
        except (OSError, InvalidInput, RecursionError) as error:
            log.warning("cannot tell the job of process %d: %r", self.key[0], str(error)[:200])
            return
        self.rank = identity.rank
        # FTBUS_RANK stands, since a scheduler that sets it knows the job's ranks by that number.
        if WRAPPED in variables and not variables.get("FTBUS_RANK"):
            self.has_own_rank = self.rank is not None and not identity.inherited
        # A wrapper that is not bound may still listen for its job's name, and would obey a fault.
        if identity.job != self.alias and WRAPPED not in variables:
            self.job = identity.job


@dataclass(eq=False)
class ChipHolders:
    """Holds each chip's processes. They are kept in a note, for a chip that drops in a restart."""

    node: str
    spool: Spool
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        saved = msgspec.convert(self.spool.recall(_NOTE) or [], list[tuple[int, HoldingProcess]])
        self._held = {(device, each.key[0]): each for device, each in saved if each.is_alive()}
        self._saved = msgspec.to_builtins(saved)
        self._unconfirmed: dict[int, frozenset[int]] = {}  # the latest list of each chip
        # Why the agent cannot tell which chips a process opens, for as long as it cannot.
        self.obstacle: str | None = None
        self.ignored: ProcessKey | None = None  # the agent's burn-in, with all that it has started

    def __iter__(self) -> Iterator[tuple[int, HoldingProcess]]:
        held = self._held.items()
        return ((device, each) for (device, _), each in held if self.ignored not in each.lineage)

    def add_listed(self, listing: Mapping[int, frozenset[int] | None]) -> None:
        """Take the driver's list of each chip's pids, which is None where it could not say."""
        self._unconfirmed = {device: pids for device, pids in listing.items() if pids is not None}
        obstacle = _NOT_LISTED if listing and not self._unconfirmed else None
        if obstacle and not self.obstacle:
            log.warning("%s, so their last known holders stand", obstacle)
        self.obstacle = obstacle
        held = {place: holder for place, holder in self._held.items() if holder.is_alive()}
        known = {pid: holder for (_, pid), holder in held.items()}
        known |= self._meet({pid for pids in self._unconfirmed.values() for pid in pids} - {*known})
        for device, pids in self._unconfirmed.items():
            held |= {(device, pid): known[pid] for pid in sorted(pids) if pid in known}
        self._held = held
        self._note_changes()

    def confirm(self, device: int) -> None:
        """The chip has been seen working since it was listed, so those not listed have left it."""
        if (pids := self._unconfirmed.pop(device, None)) is None:
            return
        if left := [(on, pid) for on, pid in self._held if on == device and pid not in pids]:
            for place in left:
                del self._held[place]
            self._note_changes()

    def below(self, process: ProcessKey) -> list[tuple[int, HoldingProcess]]:
        """Return the chips that a process or its descendants hold, each with its holder."""
        return [(device, holder) for device, holder in self if process in holder.lineage]

    def _meet(self, pids: set[int]) -> dict[int, HoldingProcess]:
        """Find out who these processes are, and leave out those that have ended."""
        met = {}
        for pid in pids:
            lineage = [(each.pid, each.started) for each in processes.lineage(pid)]
            if lineage and (user := _real_user(pid)):
                met[pid] = HoldingProcess(lineage, user, f"{self.node}-{pid}")
        # Reading an environment takes a lock that a process stuck in the driver may hold for ever.
        readers = [threading.Thread(target=each.read_name, daemon=True) for each in met.values()]
        deadline = time.monotonic() + _NAMING_S
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join(max(0.0, deadline - time.monotonic()))
        return met

    def _note_changes(self) -> None:
        """Save and announce what has changed, which includes a name that was read too late."""
        if (state := msgspec.to_builtins(list(self))) != self._saved:
            self._saved = state
            self.spool.remember(_NOTE, state or None)
            self.on_change()


def environment_of(pid: int) -> dict[str, str]:
    """Return the variables with which a process was started. This can block, or raise OSError."""
    with Path(f"/proc/{pid}/environ").open("rb") as file:
        entries = file.read(_LONGEST_ENVIRONMENT).decode(errors="replace").split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def _real_user(pid: int) -> str | None:
    """Return who started the process. A set-uid program has root's id, and its caller's names."""
    with suppress(OSError):
        if found := re.search(rb"^Uid:\s+(\d+)", Path(f"/proc/{pid}/status").read_bytes(), re.M):
            return user_name(int(found[1]))
    return None

"""The interface between a source of the host's health and the agent.

A source is plain blocking code. The agent gives each one a thread, and calls its methods from that
thread alone. A source never grades, counts or remembers open faults: it says what it sees, and
the rules do the rest. A fault is identified by its code and component, whichever source saw it. So
the kernel log can open a fault that a probe of another source closes.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from ftbus.events.catalog.node import Impact
from ftbus.events.catalog.npu import Chip
from ftbus_agents.host.values import SettingsTable

if TYPE_CHECKING:  # the pure engine imports this module
    from ftbus_agents.npu.driver.monitor import ChipMonitor

S = TypeVar("S", bound=SettingsTable)
T = TypeVar("T")


class CannotRead(Exception):
    """A source can read nothing now. The message says why, and what a person can do about it."""


class SymptomKind(StrEnum):
    """Says whether a symptom is a state, a one-off, or the end of either."""

    # It is so now. The source repeats it in every report, and it has ended when one leaves it out.
    HOLDS = "holds"
    # It has happened. Its fault stays until ENDED, or until its rule closes it in another way.
    OCCURRED = "occurred"
    # It is over. Any source may say so, and it costs nothing if no such fault is open.
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class Victim:
    """A process that the kernel has killed, by which its job can be found."""

    pid: int
    uid: int | None = None
    cgroup: str | None = None  # such as /system.slice/slurmstepd.scope/job_7/step_0


@dataclass(frozen=True, slots=True)
class Symptom:
    """One thing that a source has seen. The agent shortens texts, and makes them printable."""

    code: str  # such as nic/link-down. Without a rule of its own, that of nic applies.
    component: str  # such as nic/eth0
    kind: SymptomKind
    description: str = ""  # what was seen, for people
    # How often it has OCCURRED, such as the rise of a counter. For a state, 0 says that this only
    # repeats the last reading.
    count: int = 1
    time: float | None = None  # Unix time, if not now. A saved file may count from any moment.
    part: str = ""  # where a state was read; see `HostReport.unreadable`
    device: int | None = None  # the physical id of the one chip that it concerns
    shared: str | None = None  # a likely cause outside the node, such as nfs/SERVER
    impact: Impact | None = None  # the source's own grade. It beats a built-in rule's.
    at_most: Impact | None = None  # no rule grades it worse than this: it is only a warning
    # A state that only the source's memory keeps up, such as a logged machine check. No reading
    # will show that it is over, so its fault names its rule's first way to close, and not a probe.
    latched: bool = False
    victim: Victim | None = None  # if set, only that process's job is told, and no fault opens


@dataclass(frozen=True, slots=True)
class HostReport:
    """What one call of `HostSource.read` has found."""

    symptoms: Sequence[Symptom] = ()  # oldest first
    # The parts that could not be read, each with the reason. The states that were last seen in such
    # a part stay as they were, and the bus is told that the source fails.
    unreadable: Mapping[str, str] = field(default_factory=dict)
    skipped: Collection[str] = ()  # likewise, but nothing is wrong: they were not due, for one
    # JSON for the source's next constructor, such as a cursor. It reaches the disk together with
    # the faults that this report leads to. Do not change it afterwards. None keeps the last one.
    note: Any = None
    more: bool = False  # there is more to read at once. Keep a report to a few hundred lines.
    new_boot: bool = False  # only in `scan`: the host has booted anew before these symptoms
    time: float | None = None  # only in `scan`: that of the last line read, with a symptom or not


@dataclass(frozen=True, slots=True)
class PatternMatch:
    """Says which rule's `pattern` was found in a line of the kernel log."""

    code: str
    groups: Mapping[str, str]  # its named groups that took part
    # The rule's `component`, with each {group} filled in. It is "kernel" if the rule has none.
    component: str
    builtin: bool  # if not, it is a site's: report it as OCCURRED, just as it is


class HostView(Protocol):
    """What a source may ask about the host. It can be called from any thread."""

    @property
    def root(self) -> Path:
        """Where the host's /sys, /proc, /dev and mounts are. It is / outside a container."""

    @property
    def node(self) -> str: ...

    def chips(self) -> Sequence[Chip]:
        """Return the node's chips. There are none in `ftbus health scan`."""

    def resetting(self) -> Collection[int]:
        """Return the chips that are being reset or serviced, or have been in the last minute.

        The agent ignores new symptoms that name one of these as their `device`.
        """

    def ask_driver(self, call: Callable[["ChipMonitor"], Awaitable[T]], timeout_s: float) -> T:
        """Run `call` in the agent's event loop. Raise CannotRead if it is late or has no driver."""

    def match(self, lines: Sequence[str]) -> list[PatternMatch | None]:
        """Return for each line the first rule whose pattern it has. The site's are tried first."""


class HostSource(ABC, Generic[S]):
    """Reads one part of the host. To add one, subclass this, and list it in `registry.py`.

    The constructor must not touch the host. An exception from any other method is reported as the
    source's failure, and the source is then built anew from its last note.
    """

    name: ClassVar[str]  # in the health file's `sources`, and the name of its table there
    settings_type: ClassVar[type[SettingsTable]] = SettingsTable  # that table
    rules_file: ClassVar[Path | None] = None  # its built-in rules; see `rules.py`
    scan_forms: ClassVar[tuple[str, ...]] = ()  # its options of `health scan`, such as kernel-log

    every_s: float = 10.0  # between calls of `read`
    timeout_s: float = 60.0  # a call that takes longer is reported as hung

    def __init__(
        self, host: HostView, settings: S, note: Any = None, rebooted: bool = False
    ) -> None:
        """`note` is that of the last report, or None. `rebooted`: it is from an earlier boot."""
        self.host = host
        self.settings = settings

    def why_absent(self) -> str | None:
        """Return why this host has nothing to read, such as no BMC, or else None.

        An absent source is left out, unless `sources` names it. It is asked again now and then.
        """
        return None

    @abstractmethod
    def read(self) -> HostReport:
        """Return what holds now, and what has happened since the last call, or raise CannotRead."""

    def fileno(self) -> int | None:
        """Return a descriptor of a stream. `read` is then also called whenever that is readable."""
        return None

    def pardon(self, faults: Collection[tuple[str, str]]) -> None:
        """A person has said that these faults, each a code and a component, are mended.

        Drop what only memory holds against them, such as a vanished device that is still expected.
        A state that the next `read` reports again opens again.
        """

    def scan(self, form: str, path: Path) -> Iterable[HostReport]:
        """Read a saved file in one of `scan_forms`. Raise InvalidInput if it is no such file."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of descriptors and child processes."""

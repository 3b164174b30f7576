"""What a cluster manager tells the core, and what the core asks of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ftbus import catalog
from ftbus_agents.fleet.indexes import Attempt as Attempt


@dataclass(frozen=True, slots=True)
class ManagedJob:
    """One attempt of a job as the cluster manager has it, named as its ranks name it.

    | state   | has chips | can be moved |                                                   |
    |---------|-----------|--------------|---------------------------------------------------|
    | waiting | no        | no           | queued, or queued again under its next attempt    |
    | running | yes       | yes          | until all its processes are gone                  |
    | leaving | yes       | no           | requeued, evicted or cancelled, and not yet gone  |
    | failed  | no        | yes          | ended badly, maybe by our abort                   |

    No two runs may share both names: what is heard of an attempt is remembered.
    An attempt that succeeded or was cancelled is left out of the view once it is gone.
    """

    name: str
    attempt: str
    state: Literal["waiting", "running", "leaving", "failed"] = "running"
    # By node. No seats on a node: the job is there, on chips that are not known.
    seats: Mapping[str, tuple[catalog.scheduling.Seat, ...]] = field(default_factory=dict)
    owner: str | None = None  # the Unix user of its processes
    faltering: bool = False  # some of its processes are gone: a witness against a lost node
    doubtful: bool = False  # though "failed", it may as well have succeeded
    immovable: str = ""  # why it cannot run again; an operator is paged in place of a move
    cancel: bool = False  # though immovable, pass it to `move`, which ends it for good
    no_evacuation: str = ""  # why an evacuation would end it for good; an operator is paged instead
    unmanaged: bool = False  # another system moves it: it is only waited for
    cause: str | None = None  # the id of the event that gave it its chips, where there is one
    chipless: frozenset[str] = frozenset()  # the nodes where it runs, and is known to use no chip
    size: int | None = None  # set if it recovers: a seat with a rank from here up is a standby's
    # How the chips that a recovering job has left come back. "itself": with its processes' exit.
    # "evict": by `EvictLeftovers`. "lend": they stay allocated, and may be reset all the same.
    frees_chips: Literal["itself", "evict", "lend"] = "itself"

    @property
    def key(self) -> Attempt:
        return self.name, self.attempt

    @property
    def has_chips(self) -> bool:
        return self.state in ("running", "leaving")

    @property
    def nodes(self) -> Collection[str]:
        return self.seats.keys() | self.chipless if self.chipless else self.seats.keys()

    def are_standbys(self, ranks: Collection[int | None]) -> bool:
        size = self.size
        return bool(ranks and size and all((each or 0) >= size for each in ranks))

    def has_no_rank_on(self, node: str) -> bool:
        """Whether it is known to have only standbys there, and processes that they replaced."""
        size = self.size
        return bool(size and all(s.rank is None or s.rank >= size for s in self.seats[node]))

    def is_on(self, node: str) -> bool:
        return node in self.seats or node in self.chipless

    def may_use(self, node: str, devices: Sequence[int] | None) -> bool:
        """Whether it is on any of these chips, or on that node's chips without saying which.

        With None, the question is whether it is on the node at all.
        """
        if devices is None:
            return self.has_chips and self.is_on(node)
        seats = self.seats.get(node)
        if seats is None or not self.has_chips:
            return False
        return not seats or any(seat.device in devices for seat in seats)


@dataclass(frozen=True, slots=True)
class Host:
    """A node, as the cluster manager has it."""

    held: str | None = None  # our own hold: its reason, exactly as `HoldNode` gave it
    held_devices: frozenset[int] | None = None  # what that hold covers; None: the whole node
    foreign: str | None = None  # someone else's drain or cordon: its reason
    exclusive: bool = False  # the foreign hold leaves no room for ours, until it ends
    down: bool = False  # the manager cannot reach it either: a witness against a lost node
    rebooting: bool = False  # the manager is rebooting it

    def bars(self, devices: frozenset[int] | None) -> bool:
        """Whether no new work can start on these chips, or with None on the whole node."""
        if self.foreign is not None or (self.held is not None and self.held_devices is None):
            return True
        return devices is not None and devices <= (self.held_devices or frozenset())


@dataclass(frozen=True, slots=True)
class Cluster:
    """All nodes and jobs, as the cluster manager has them.

    A back end must read the nodes before the jobs. Otherwise it could show a node as held, and
    miss a job that started there just before the hold.

    The planner looks only at what differs from the last view, so a change needs a new `hosts` or
    `jobs`. A host may be replaced in place only if its node's conditions have changed too, or with
    a call of `SchedulerPlanner.host_changed`.
    """

    hosts: Mapping[str, Host]  # a node that is not here is never held or drained
    jobs: Sequence[ManagedJob] = ()
    with_chips: frozenset[str] = frozenset()  # the hosts that it knows to have chips
    switched_off: frozenset[str] = frozenset()  # nodes that it has, but that are not in `hosts`


@dataclass(frozen=True, slots=True)
class HoldNode:
    """Start no new work on these chips: a drain in Slurm, a taint in Kubernetes."""

    node: str
    reason: str  # one line of printable ASCII, at most 200 characters
    devices: frozenset[int] | None  # None: the whole node. A back end may hold more than asked


@dataclass(frozen=True, slots=True)
class ReleaseNode:
    """Undo our own hold."""

    node: str


@dataclass(frozen=True, slots=True)
class MoveJob:
    """End this attempt, and have the job run again."""

    job: ManagedJob = field(compare=False)
    attempt: Attempt
    reason: str


@dataclass(frozen=True, slots=True)
class EvictLeftovers:
    """Evict what a recovering attempt has left on these chips. The attempt runs on elsewhere."""

    attempt: Attempt
    node: str
    devices: frozenset[int] | None  # None: the whole node
    in_use: frozenset[int]  # the node's chips that the attempt still needs
    reason: str


Action = HoldNode | ReleaseNode | MoveJob | EvictLeftovers

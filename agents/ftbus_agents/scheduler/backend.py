"""What the scheduler needs from a cluster manager, such as Slurm or Kubernetes."""

from collections.abc import Callable, Collection
from typing import Protocol, TypeVar, runtime_checkable

import ftbus
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.cluster import (
    Cluster,
    EvictLeftovers,
    HoldNode,
    MoveJob,
    ReleaseNode,
)

T = TypeVar("T")


class BackendError(ftbus.BusError):
    """The cluster manager refused, failed or could not be reached. The text is for an operator."""


class Backend(Protocol):
    """A back end only reads and changes its manager. The driver publishes every event.

    Any call but `follow` may raise BackendError, or be cancelled for taking too long. The driver
    repeats an action for as long as the view shows it undone, so each must be idempotent, and
    must look at the manager's present state first. Actions on different nodes and jobs run at
    the same time. None is called without --act, or outside --only.
    """

    async def follow(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        """Runs while this scheduler holds the lease, and never returns.

        Call `changed` whenever `look` may have news: from a watch, or every few seconds.
        """

    async def look(self) -> Cluster:
        """The present view. Raise rather than give one that may be stale: nothing is decided then.

        The driver also calls it after each action, and when a fault or a reset request opens.
        """

    async def hold(self, order: HoldNode) -> None:
        """Start no new work there, and leave running jobs alone. Never overwrite a foreign hold."""

    async def release(self, order: ReleaseNode) -> None:
        """Undo our own hold, and nothing else."""

    async def move(self, order: MoveJob) -> None:
        """Requeue or evict exactly this attempt, running or failed. A later one is left alone.

        Return only if the attempt has been moved, now or earlier: JOB_RESCHEDULED follows.
        """


class ReadFleet(Protocol):
    """Calls a function with the scheduler's own `Fleet`, in the one thread that may touch that."""

    async def __call__(self, read: Callable[[Fleet], T]) -> T: ...


@runtime_checkable
class FleetReadingBackend(Protocol):
    """A back end whose view also depends on the bus. `read_fleet` is set before each `follow`."""

    read_fleet: ReadFleet
    kinds_read: Collection[str]  # the driver calls `look` when one of these conditions changes


@runtime_checkable
class EvictingBackend(Protocol):
    """A back end that can take some of a job's chips back. Its jobs' `frees_chips` is "evict"."""

    async def evict_leftovers(self, order: EvictLeftovers) -> None:
        """Evict only what is wholly on chips that the attempt no longer uses."""

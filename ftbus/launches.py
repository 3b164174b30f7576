"""Tells apart the launches that share a job's name, such as the steps of one Slurm job.

A *launch* is the ranks that one srun, mpiexec or torchrun has started together. What happens among
them, such as a crash, a hang or an agreement on a step, concerns no other launch. A hardware fault
concerns the whole job.

The events of ranks, and the faults that hit them, say so in the payload field `launches`. An event
without it, as from an older rank or agent, concerns every launch of its attempt.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from ftbus.events.event import Draft, Event

LAUNCHES = "launches"

# torchrun starts the ranks of one round together. This allows for load, and for the nodes' clocks.
_SAME_ROUND_S = 5.0
_MOST_LAUNCHES = 24  # what an event has room for


@dataclass(frozen=True, slots=True)
class LaunchId:
    """Identifies a launch. Its `name` and `scope` are paths, whose last part a rank may not know.

    `scope` is set if the job's name is only what a launcher or a host happened to call it, which
    unrelated jobs may be called too. Ranks of another scope are then another job altogether.
    """

    name: str = ""  # empty: no launcher has started the rank, and its launch is the whole attempt
    scope: str | None = None
    started: float | None = None  # when torchrun started the rank, if its nodes may count apart

    def includes(self, other: LaunchId) -> bool:
        return _paths_agree(self.name, other.name) and self.shares_job(other)

    def shares_job(self, other: LaunchId) -> bool:
        return _paths_agree(self.scope or "", other.scope or "")


# msgspec compiles a dataclass's annotations when it first meets it, and a fault must not wait.
msgspec.convert((), list[LaunchId])


def _paths_agree(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other))
    return f"{longer}/".startswith(f"{shorter}/") if shorter else not longer


def with_launches(
    payload: Mapping[str, Any], launches: Iterable[LaunchId | None]
) -> Mapping[str, Any]:
    """Return the payload with these launches, or unchanged if it is for the whole attempt."""
    distinct = dict.fromkeys(launches)
    if not (0 < len(distinct) <= _MOST_LAUNCHES and all(each and each.name for each in distinct)):
        return payload
    whole = msgspec.to_builtins(list(distinct))
    stated = [{key: value for key, value in each.items() if value is not None} for each in whole]
    return {**payload, LAUNCHES: stated}


def launches_of(event: Event | Draft) -> list[LaunchId]:
    try:
        return msgspec.convert(event.payload.get(LAUNCHES, ()), list[LaunchId])
    except msgspec.ValidationError:
        return []


def is_for_others(event: Event, launch: LaunchId | None) -> bool:
    """Whether an event that names a rank's job is nonetheless no concern of that rank's launch."""
    if launch is None or not (theirs := launches_of(event)):
        return False
    return not any(map(launch.shares_job if event.role == "agent" else launch.includes, theirs))


def is_of_same_round(event: Event, launch: LaunchId | None) -> bool:
    """Whether an event is about ranks that torchrun started together with this launch's.

    Each node's torchrun counts only the restarts that its own ranks have caused. So the ranks of
    one round may have different attempts, and no variable of theirs names the round.
    """
    if launch is None or (started := launch.started) is None:
        return False
    starts = (each.started for each in launches_of(event) if launch.includes(each))
    return any(each is not None and abs(each - started) < _SAME_ROUND_S for each in starts)


def is_unscheduled(event: Event) -> bool:
    """Whether the event is about ranks whose job's name may only happen to be a scheduler's."""
    return bool(launches := launches_of(event)) and all(each.scope for each in launches)

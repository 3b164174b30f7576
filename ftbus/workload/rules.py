"""Which events a rank obeys, and what each means for it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.catalog.kind import MPI_SPACE, SCHEDULER_SPACE
from ftbus.events.catalog.npu import NPU_FAULT, Level
from ftbus.events.catalog.scheduling import JOB_RESCHEDULED
from ftbus.events.event import Event, Role
from ftbus.workload.identity import Identity

HARDWARE_FAULT = 75
EVACUATED = 76
PEER_FAILED = 77

# MPI libraries publish these in their own spaces, each with its own severity.
FAILURES = {
    ranks.FTB_MPI_PROCS_ABORTED.name: "aborted",
    ranks.FTB_MPI_PROCS_DEAD.name: "died",
    ranks.FTB_MPI_PROCS_UNREACHABLE.name: "cannot be reached",
    ranks.RANKS_HUNG.name: "hung",
}

_AUTHORITIES = frozenset({Role.AGENT, Role.CONTROLLER, Role.OPERATOR})
_CLOCK_SKEW_S = 5.0
_RANKS_SHOWN = 8


class Ending(NamedTuple):
    """Why a rank is ended: its exit status, the words for people, and the event behind it."""

    status: int
    reason: str
    cause: str | None = None


@dataclass(frozen=True, slots=True)
class Audience:
    identity: Identity
    user: str | None
    role: str | None
    began: float  # on the bus's clock

    def obeys(self, event: Event) -> bool:
        identity = self.identity
        trusted = event.role in _AUTHORITIES or (event.user, event.role) == (self.user, self.role)
        if event.job != identity.job or not trusted:
            return False
        # A launcher's own counter cannot be compared with a scheduler's name for the attempt.
        comparable = identity.scheduled or event.space.lower() != SCHEDULER_SPACE
        if event.attempt is not None and identity.attempt is not None and comparable:
            return covers(event.attempt, identity.attempt)
        if JOB_RESCHEDULED.matches(event):
            return False  # it may be what started this very run
        if event.role == Role.LOCAL and event.attempt is not None:
            return False  # it is from inside a launcher that restarts its own ranks
        if not event.seq:
            return True  # it comes straight from the agent, about a chip that the job is on now
        # What has waited in a node's spool is about an earlier run.
        spooled = event.role in (Role.LOCAL, Role.AGENT)
        old = spooled and event.time.timestamp() < self.began - _CLOCK_SKEW_S
        return not old and event.stored.timestamp() >= self.began


def covers(named: str | None, attempt: str | None) -> bool:
    """A scheduler's attempt "2" includes "2.0", "2.1" and so on of a launcher inside it."""
    return None in (named, attempt) or f"{attempt}.".startswith(f"{named}.")


def fault_level(event: Event) -> Level | None:
    try:
        return Level(event.payload["level"]) if NPU_FAULT.matches(event) else None
    except (KeyError, ValueError):
        return None


def incident(event: Event) -> str:
    """The same for all that tell of one thing, such as a fault whose count has changed."""
    if not NPU_FAULT.matches(event):
        return event.id
    return repr([event.node, *map(event.payload.get, ("device", "code", "first", "level"))])


def describe_fault(event: Event) -> str:
    code, level, device = map(event.payload.get, ("code", "level", "device"))
    return f"fault {code} ({level}) on device {device} of {event.node}"


def ending_for(event: Event) -> Ending | None:
    if JOB_RESCHEDULED.matches(event):
        evacuated = event.payload.get("why") == "evacuation"
        return Ending(EVACUATED if evacuated else PEER_FAILED, "the job has been moved", event.id)
    if event.closes:
        return None
    if level := fault_level(event):
        return Ending(HARDWARE_FAULT, describe_fault(event), event.id) if level.aborts_job else None
    if verb := FAILURES.get(event.name.upper()):
        why = event.payload.get("reason") if event.space.lower() == MPI_SPACE else None
        reason = f"{name_ranks(event.ranks)} {verb}" + (f": {str(why)[:300]}" if why else "")
        return Ending(PEER_FAILED, reason, event.id)
    return None


def report_of(ending: Ending) -> Kind[Note]:
    evacuated = ending.status == EVACUATED
    return ranks.FTB_MPI_PROCS_CKPT_FAIL if evacuated else ranks.FTB_MPI_PROCS_ABORTED


def name_ranks(numbers: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(numbers)[:_RANKS_SHOWN]))
    more = f" and {len(numbers) - _RANKS_SHOWN} more" if len(numbers) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(numbers) > 1)} {shown}{more}" if numbers else "the job"


def first_to_stop(
    answers: Mapping[int, ranks.Pulse], silent: Collection[int]
) -> tuple[list[int], str]:
    """The ranks to blame for a hang, and the evidence. Times are not compared: in a job that
    moves in step, which rank finished the last step first is chance."""
    if stopped := sorted(rank for rank, pulse in answers.items() if pulse.stopped):
        return stopped, "stopped by a signal"
    if silent:
        return sorted(silent), "no answer to the roll call"
    steps = {rank: pulse.step for rank, pulse in answers.items() if pulse.step is not None}
    if len(steps) == len(answers) and len(set(steps.values())) > 1:
        least, most = min(steps.values()), max(steps.values())
        behind = sorted(rank for rank, step in steps.items() if step == least)
        return behind, f"at step {least}, while others are at {most}"
    return [], "nothing shows which rank stopped first"

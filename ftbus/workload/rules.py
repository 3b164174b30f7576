"""Which events a rank obeys, and what each means for it. machine.py decides what it then does."""

from collections.abc import Collection

from msgspec import Struct, convert, to_builtins

from ftbus.events.catalog import ranks
from ftbus.events.catalog.kind import MPI_SPACE, SCHEDULER_SPACE
from ftbus.events.catalog.npu import Level
from ftbus.events.catalog.scheduling import JOB_EVACUATE, JOB_RESCHEDULED
from ftbus.events.event import Event, Role
from ftbus.exits import EVACUATED as EVACUATED
from ftbus.exits import HARDWARE_FAULT as HARDWARE_FAULT
from ftbus.exits import PEER_FAILED as PEER_FAILED
from ftbus.health import Impact, Problem, is_inferred, read_problem
from ftbus.launches import LaunchId, is_for_others, is_of_same_round, launches_of
from ftbus.workload.identity import Identity

# An agent signals a command only if its wrapper has this version too. Raise it with any change to
# which hardware faults end a rank, or to what `obeys` reads of an identity.
VERSION = 1

# MPI libraries publish these in their own spaces, each with its own severity.
FAILURES = {
    ranks.FTB_MPI_PROCS_ABORTED.name: "aborted",
    ranks.FTB_MPI_PROCS_DEAD.name: "died",
    ranks.FTB_MPI_PROCS_UNREACHABLE.name: "cannot be reached",
    ranks.RANKS_HUNG.name: "hung",
}

RANKS_NAMED = 4096  # the most that an event has room for

_AUTHORITIES = frozenset({Role.AGENT, Role.CONTROLLER, Role.OPERATOR})
_CLOCK_SKEW_S = 5.0
_RANKS_SHOWN = 8
_STACK_GROUPS = 6
_RANKS_IN_GROUP = 128


class Ending(Struct, tag="end", array_like=True):
    """Why a rank ends: its exit status, the words for people, and the id of the event behind it.

    It is also the message that tells a wrapper so (nesting.py), which fixes the fields' order.
    """

    status: int
    reason: str
    cause: str | None = None


class Alarm(Struct):
    """An event that tells of a hardware problem, a peer's failure, or the job's move."""

    event: Event
    incident: str  # the same for all events about one thing, such as a fault whose count changes
    reason: str
    status: int | None  # what it ends the rank with; None if it is only worth a warning
    redo: bool = False  # the chip works on, but its last results cannot be trusted

    @property
    def is_recoverable(self) -> bool:
        """Whether it tells of a failure. An abort or a move is somebody's decision, and stands."""
        decided = JOB_RESCHEDULED.name, ranks.FTB_MPI_PROCS_ABORTED.name
        return self.status is not None and self.event.name.upper() not in decided

    @property
    def ending(self) -> Ending | None:
        return Ending(self.status, self.reason, self.event.id) if self.status else None


class EvacuationOrder(Struct):
    """A JOB_EVACUATE, with its payload read."""

    event: Event
    reason: str
    deadline: float


class _StatedCause(Struct):
    """What a move or a failure says of its cause. A rank ends even if the payload is malformed."""

    why: object = None
    reason: object = None


def obeys(identity: Identity, event: Event, known_as: object, began: float) -> bool:
    """Whether an event is about this rank's own run, and from someone that the rank trusts.

    `known_as` is the rank's own user and role, and `began` is its start, on the bus's clock.
    """
    trusted = event.role in _AUTHORITIES or (event.user, event.role) == known_as
    if event.job != identity.job or not trusted or is_inferred(event):
        return False
    if is_for_others(event, identity.launch):
        return False
    # A launcher's own counter cannot be compared with a scheduler's name for the attempt.
    comparable = identity.scheduled or event.space.lower() != SCHEDULER_SPACE
    if event.attempt is not None and identity.attempt is not None and comparable:
        if covers(event.attempt, identity.attempt):
            return True
        # Rounds can follow each other within seconds, so the last one's end must not pass for this.
        return is_of_same_round(event, identity.launch) and _is_news(event, began)
    if JOB_RESCHEDULED.matches(event):
        return False  # it may be what started this very run
    if event.role == Role.LOCAL and event.attempt is not None:
        return False  # it is from inside a launcher that restarts its own ranks
    return _is_news(event, began)


def _is_news(event: Event, began: float) -> bool:
    """Whether the event has happened since a rank began."""
    if not event.seq:
        return True  # it comes straight from the agent, about a chip that the job is on now
    # What has waited in a node's spool is about an earlier run.
    spooled = event.role in (Role.LOCAL, Role.AGENT)
    old = spooled and event.time.timestamp() < began - _CLOCK_SKEW_S
    return not old and event.stored.timestamp() >= began


def covers(named: str | None, attempt: str | None) -> bool:
    """Whether an event that names one attempt applies to a rank of another.

    A scheduler's attempt "2" includes "2.0", "2.1" and so on of a launcher inside it.
    """
    return None in (named, attempt) or f"{attempt}.".startswith(f"{named}.")


def covering(attempt: str) -> list[str]:
    """List the attempts whose events apply to a rank of this one: "2" and "2.1" for "2.1".

    Only the outermost and the innermost few are listed, so that they fit into a filter.
    """
    parts = attempt.split(".")
    named = [name for n in range(len(parts)) if (name := ".".join(parts[: n + 1]))]
    return list(dict.fromkeys(named[:1] + named[-3:]))


def concerns(event: Event, attempt: str | None, launch: LaunchId | None) -> bool:
    """Whether an event of a job is about the ranks of this attempt and launch, whenever it was."""
    in_attempt = covers(event.attempt, attempt) or is_of_same_round(event, launch)
    return in_attempt and not is_for_others(event, launch)


def may_be_for_namesake(event: Event, launch: LaunchId | None) -> bool:
    """Whether only the bus can tell that an event is not for a scheduler's job of the same name."""
    from_daemon = event.role in (Role.AGENT, Role.CONTROLLER)
    return bool(launch and launch.scope and from_daemon) and not launches_of(event)


def ends_without_inquiry(identity: Identity, event: Event, ending: Ending, began: float) -> bool:
    """Whether a wrapper takes the ending of an event that it obeys without asking anyone.

    It asks the bus about a stored event from before its start, or one that may be a namesake's.
    Any ending but a hardware fault may be left to a launcher, or to a command that is saving.
    """
    in_doubt = event.stored.timestamp() < began or may_be_for_namesake(event, identity.launch)
    return ending.status == HARDWARE_FAULT and not (event.seq and in_doubt)


def is_loss_of_peer(event: Event, identity: Identity, is_wrapper: bool) -> bool:
    """Whether the event says only that other ranks are gone, which a launcher may deal with."""
    name = event.name.upper()
    if event.role == Role.CONTROLLER or identity.rank in event.ranks:
        return False
    if name == ranks.FTB_MPI_PROCS_UNREACHABLE.name:
        return is_wrapper  # a guard's collective has failed already
    return name in (ranks.FTB_MPI_PROCS_DEAD.name, ranks.FTB_MPI_PROCS_ABORTED.name)


def interpret(event: Event) -> Alarm | EvacuationOrder | None:
    """Return what an event means for a rank that obeys it, as an input of its state machine."""
    stated = convert(event.payload, _StatedCause)
    if JOB_RESCHEDULED.matches(event):
        status = EVACUATED if stated.why == "evacuation" else PEER_FAILED
        return Alarm(event, event.id, "the job has been moved", status)
    if event.closes:
        return None
    if problem := read_problem(event):
        return _alarm_for(problem) if problem.impact > Impact.NOTE else None
    if verb := FAILURES.get(event.name.upper()):
        why = event.space.lower() == MPI_SPACE and stated.reason
        reason = f"{name_ranks(event.ranks)} {verb}" + (f": {str(why)[:300]}" if why else "")
        return Alarm(event, event.id, reason, PEER_FAILED)
    order = JOB_EVACUATE.read(event)
    return EvacuationOrder(event, order.reason, order.deadline) if order else None


def _alarm_for(problem: Problem) -> Alarm:
    # A guard names the incident to its wrapper, which may be of another release: keep the form.
    node, _, *details = to_builtins(problem.episode)
    device = "an unknown device" if problem.device is None else f"device {problem.device}"
    fault = f"fault {problem.code} ({problem.level}) on {device} of {node}"
    reason = fault if problem.level else f"{node}: {problem.summary}"
    status = HARDWARE_FAULT if problem.impact >= Impact.ABORT else None
    redo = problem.level is Level.RESTART_REQUEST
    return Alarm(problem.event, repr([node, *details]), reason, status, redo)


def ending_for(event: Event) -> Ending | None:
    """Return the ending that an event calls for at once, if any."""
    return alarm.ending if isinstance(alarm := interpret(event), Alarm) else None


def name_ranks(numbers: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(numbers)[:_RANKS_SHOWN]))
    more = f" and {len(numbers) - _RANKS_SHOWN} more" if len(numbers) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(numbers) > 1)} {shown}{more}" if numbers else "the job"


def first_to_stop(answers: dict[int, ranks.Pulse], silent: set[int]) -> tuple[list[int], str]:
    """Return the ranks to blame for a hang, and the evidence, from the answers to a roll call.

    Times are not compared: in a job that moves in step, which rank finished the last step first
    is chance.
    """
    if stopped := sorted(rank for rank, pulse in answers.items() if pulse.stopped):
        return stopped, "stopped by a signal"
    if silent:
        return sorted(silent), "no answer to the roll call"
    steps = {rank: pulse.step for rank, pulse in answers.items() if pulse.step is not None}
    if len(steps) == len(answers) and len(set(steps.values())) > 1:
        least, most = min(steps.values()), max(steps.values())
        behind = sorted(rank for rank, step in steps.items() if step == least)
        return behind, f"at step {least}, while others are at {most}"
    if differing := _differing_ranks(answers):
        first, other = differing[0], min(answers.keys() - differing)
        here, there = _top_frames(answers[first])[0], _top_frames(answers[other])[0]
        return differing, f"rank {first} is in {here}, while others are in {there}"
    return [], "nothing shows which rank stopped first"


def _differing_ranks(answers: dict[int, ranks.Pulse]) -> list[int]:
    """Return the ranks that the others wait for, or else those that are not where most are."""
    if not (answers and all(pulse.stack for pulse in answers.values())):
        return []
    busy = sorted(rank for rank, pulse in answers.items() if not pulse.waiting)
    if 0 < len(busy) < len(answers):
        return busy
    most = max(_ranks_by_stack(answers).values(), key=len)
    return sorted(answers.keys() - most) if 2 * len(most) > len(answers) else []


def group_stacks(answers: dict[int, ranks.Pulse], blamed: list[int]) -> list[ranks.StackGroup]:
    """Group the ranks by their stacks. Those with blamed ranks come first, and then the largest."""
    suspects = set(blamed)
    groups = sorted(_ranks_by_stack(answers).items(), key=lambda group: -len(group[1]))
    ours = [group for group in groups if not suspects.isdisjoint(group[1])]
    others = [group for group in groups if suspects.isdisjoint(group[1])]
    # There is always room for one of the others, to compare with.
    shown = [*ours[: _STACK_GROUPS - bool(others)], *others][:_STACK_GROUPS]
    return [
        ranks.StackGroup(ranks=tuple(members[:_RANKS_IN_GROUP]), count=len(members), stack=stack)
        for stack, members in shown
    ]


def _ranks_by_stack(answers: dict[int, ranks.Pulse]) -> dict[tuple[str, ...], list[int]]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank in sorted(answers):
        if stack := _top_frames(answers[rank]):
            groups.setdefault(stack, []).append(rank)
    return groups


def _top_frames(pulse: ranks.Pulse) -> tuple[str, ...]:
    """Return no more of a peer's stack than the verdict has room for."""
    return tuple(each[: ranks.FRAME_CHARS] for each in (pulse.stack or ())[: ranks.STACK_FRAMES])

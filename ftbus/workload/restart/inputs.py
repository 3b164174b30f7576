"""What machine.py is told. The program's messages (channel.py) and its exit are inputs too."""

from typing import Literal

from msgspec import Struct

from ftbus.events.catalog.recovery import FailureKind, RecoveryPlan, RecoveryStart
from ftbus.workload.machine import ProgramExited
from ftbus.workload.restart import channel
from ftbus.workload.rules import Ending


class JobFailure(Struct):
    """Something has failed. `ending` is what it would have done to this rank."""

    why: FailureKind
    ending: Ending
    ranks: tuple[int, ...] = ()
    job_can_cause: bool = True


class ChipHit(Struct):
    """A fault has hit this wrapper's own chips. `key` names it until it clears."""

    key: str
    failure: JobFailure
    may_clear: bool


class ChipCleared(Struct):
    """A fault has ended."""

    key: str


class Opened(Struct):
    """A JOB_RECOVERING, with its payload read."""

    id: str
    recovery: RecoveryStart
    ranks: tuple[int, ...] = ()
    cause: str | None = None
    mine: bool = False


class Planned(Struct):
    """A RECOVERY_PLANNED, for the recovery with that id."""

    id: str | None
    plan: RecoveryPlan


class Closed(Struct):
    """The JOB_RECOVERING with that id has been closed."""

    id: str | None
    outcome: Literal["recovered", "abandoned", "superseded"]
    reason: str = ""


class ProgramFinished(Struct):
    """The command has exited, and not by a failure: it is done, or was told to end."""

    exited: ProgramExited


class ProcessEnded(Struct):
    """The result of `EndProcess`."""

    stuck: bool = False  # some of it cannot be killed


class JobRecoversInPlace(Struct):
    """A standby has learnt that the program calls `job.recover`, so it may run its set-up."""


class RankTaken(Struct):
    """This wrapper has been started for a rank that a standby took earlier, as a new pod may be."""


class Dismissed(Struct):
    """No recovery may happen any more, as when the wrapper is told from outside to end."""

    ending: Ending  # for a rank whose program is not at work, and so will give none


Wait = Literal["claim", "peers_claim", "cause", "step_end", "park", "clear", "plan", "deadline"]


class Timeout(Struct):
    """A timer has run out. It counts only if the machine is still in the same `phase`."""

    what: Wait
    phase: int


RecoveryInput = (
    JobFailure | ChipHit | ChipCleared | Opened | Planned | Closed | ProcessEnded | Dismissed
    | JobRecoversInPlace | Timeout | ProgramExited | ProgramFinished
    | RankTaken | channel.FromProgram
)  # fmt: skip


class RecoveryFacts(Struct, frozen=True):
    """What the driver knows when it passes an input."""

    now: float  # on the bus's clock
    refusal: str | None = None  # why no recovery may begin now, as while the bus is away

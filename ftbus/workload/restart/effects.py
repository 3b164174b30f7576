"""What machine.py asks for. `PrintLine` and the messages to the program are effects too."""

from msgspec import Struct

from ftbus.events.catalog.recovery import ParkReport, RecoveryPlan, RecoveryStart
from ftbus.workload.machine import PrintLine
from ftbus.workload.restart import channel
from ftbus.workload.restart.inputs import Opened, Timeout
from ftbus.workload.rules import Ending


class Claim(Struct):
    """Publish this JOB_RECOVERING, unless another wrapper is seen to be about to."""

    recovery: RecoveryStart
    ranks: tuple[int, ...]
    cause: str | None


class Coordinate(Struct):
    """Plan this recovery, and close it. `settled` says that the one before had succeeded."""

    opened: Opened
    last_plan: RecoveryPlan | None
    settled: bool


class Report(Struct):
    """Publish RANK_PARKED, with this wrapper's rendezvous if it could become rank 0."""

    id: str
    report: ParkReport


class ReportResumed(Struct):
    """Publish RANK_RESUMED."""

    id: str
    generation: int
    step: int | None = None
    reason: str = ""


class EndProcess(Struct):
    """End the command's tree, with or without its grace, and pass `ProcessEnded`."""

    at_once: bool


class StartProcess(Struct):
    """Start the command anew. With a `plan`, it is to meet its peers as that says.

    If `watched`, pass `channel.Resumed` at its first step, or at once if it never shows its steps.
    """

    generation: int
    plan: RecoveryPlan | None = None
    watched: bool = False


class DropMemory(Struct):
    """Drop what the program has had its wrapper keep."""


class TakeRank(Struct):
    """Be this rank from now on."""

    rank: int


class SetTimer(Struct):
    """Pass this input after a delay."""

    delay_s: float
    then: Timeout


class EndRank(Struct):
    """Pass this to the rank's own machine, after a delay in which that may hear of a better one."""

    ending: Ending
    delay_s: float = 0.0


RecoveryEffect = (
    Claim | Coordinate | Report | ReportResumed | EndProcess | StartProcess | DropMemory | TakeRank
    | SetTimer | EndRank | PrintLine | channel.FromWrapper
)  # fmt: skip

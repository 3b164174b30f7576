"""These events are what ranks say, and what their agents say for them.

The names are FTB's where it has one.
"""

from ftbus.events.catalog.kind import ANYONE, MPI_SPACE, Kind, Note, Payload
from ftbus.events.event import Severity

# How much of a stack an event carries.
STACK_FRAMES = 12
FRAME_CHARS = 120


class Binding(Payload):
    """A binding says which chips a running rank uses, by physical id, and which process it is."""

    devices: tuple[int, ...] = ()
    pid: int | None = None
    # Set under `ftbus run --recover`: "restart", or for rank 0 "in-place" once it is known to.
    # It is "standby" for a wrapper that has no rank yet.
    recovers: str | None = None


class Step(Payload):
    """This names a step of the job's main loop, as the program counts them."""

    step: int


class Pulse(Payload):
    """A pulse says how far a rank has got and how long it has been idle, to locate a hang."""

    idle_s: float | None = None  # None: it has made no step yet
    step: int | None = None
    stopped: bool = False  # by a signal or a debugger
    suspended: bool = False  # its hang timer is, or was within the caller's time-out
    stack: tuple[str, ...] | None = None  # the top of a guard's main thread, innermost frame first
    waiting: bool | None = None  # that thread is in a collective, or waits for its chip


class StackGroup(Payload):
    """These ranks were at the same place when their job hung."""

    ranks: tuple[int, ...]  # the lowest 128
    count: int
    stack: tuple[str, ...]


class Hang(Note):
    """This says why a job counts as hung, and where its guarded ranks were."""

    stacks: tuple[StackGroup, ...] | None = None  # at most 6, with those of the blamed ranks first


RANK_BOUND = Kind(
    MPI_SPACE, "RANK_BOUND", Severity.INFO, Binding, ANYONE,
    "A guarded process runs these ranks on these chips. While it does, its Unix user owns the"
    " job.",
)  # fmt: skip
RANK_LEFT = Kind(
    MPI_SPACE, "RANK_LEFT", Severity.INFO, Note, ANYONE,
    "Closes `RANK_BOUND`.",
)  # fmt: skip
FTB_MPI_PROCS_ABORTED = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_ABORTED", Severity.FATAL, Note, ANYONE,
    "These ranks have aborted because of the event in `cause`. Their peers abort too.",
)  # fmt: skip
FTB_MPI_PROCS_DEAD = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_DEAD", Severity.ERROR, Note, ANYONE,
    "These ranks crashed. Their peers abort.",
)  # fmt: skip
FTB_MPI_PROCS_UNREACHABLE = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_UNREACHABLE", Severity.ERROR, Note, ANYONE,
    "These ranks cannot be reached. Their peers abort.",
)  # fmt: skip
FTB_MPI_PROCS_COMM_ERROR = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_COMM_ERROR", Severity.ERROR, Note, ANYONE,
    "Communication with these ranks failed. If their node is silent too, they are unreachable.",
)  # fmt: skip
FTB_MPICH_RESOURCES = Kind(
    MPI_SPACE, "FTB_MPICH_RESOURCES", Severity.ERROR, Note, ANYONE,
    "These ranks ran out of memory or another resource.",
)  # fmt: skip
FTB_MPICH_OTHER = Kind(
    MPI_SPACE, "FTB_MPICH_OTHER", Severity.ERROR, Note, ANYONE,
    "These ranks met an error of no other kind.",
)  # fmt: skip
FTB_MPI_PROCS_CKPTED = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_CKPTED", Severity.INFO, Note, ANYONE,
    "These ranks saved a checkpoint, in answer to `JOB_EVACUATE`.",
)  # fmt: skip
FTB_MPI_PROCS_CKPT_FAIL = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_CKPT_FAIL", Severity.ERROR, Note, ANYONE,
    "These ranks exit in answer to `JOB_EVACUATE`, without a new checkpoint.",
)  # fmt: skip
FTB_MPI_PROCS_RESTARTED = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_RESTARTED", Severity.INFO, Step, ANYONE,
    "These ranks resumed from the checkpoint of this step.",
)  # fmt: skip
STEP_OFFERED = Kind(
    MPI_SPACE, "STEP_OFFERED", Severity.INFO, Step, ANYONE,
    "The earliest step at which this rank can act on `cause`.",
)  # fmt: skip
STEP_AGREED = Kind(
    MPI_SPACE, "STEP_AGREED", Severity.INFO, Step, ANYONE,
    "The step at which all ranks act on `cause`: the latest that was offered.",
)  # fmt: skip
EVACUATION_ANSWERED = Kind(
    MPI_SPACE, "EVACUATION_ANSWERED", Severity.INFO, Note, ANYONE,
    "Every rank has answered `JOB_EVACUATE`, so all may exit.",
)  # fmt: skip
ROLL_CALLED = Kind(
    MPI_SPACE, "ROLL_CALLED", Severity.WARNING, Pulse, ANYONE,
    "This rank made no step within its hang time-out, and asks how far its peers are.",
)  # fmt: skip
ROLL_ANSWERED = Kind(
    MPI_SPACE, "ROLL_ANSWERED", Severity.INFO, Pulse, ANYONE,
    "How far this rank is, in answer to `ROLL_CALLED`.",
)  # fmt: skip
ROLL_DISMISSED = Kind(
    MPI_SPACE, "ROLL_DISMISSED", Severity.INFO, Note, ANYONE,
    "There is no hang: these ranks have suspended their hang timers. All time their steps afresh.",
)  # fmt: skip
RANKS_HUNG = Kind(
    MPI_SPACE, "RANKS_HUNG", Severity.ERROR, Hang, ANYONE,
    "The attempt makes no progress, so all abort. `ranks` names the first to stop, if known.",
)  # fmt: skip

"""These events are what the wrappers of a job under `ftbus run --recover` say to each other.

A recovery has a number, its *generation*. The wrapper whose JOB_RECOVERING for that number is first
in the log is its *coordinator*. It alone reads the ranks' reports, so a recovery costs the bus a
few events for each node, and none for each pair. A *standby* is a wrapper whose rank is beyond the
job's size. It is known by that number until a plan gives it a rank.
"""

from typing import Literal

from ftbus.events.catalog.kind import ANYONE, MPI_SPACE, Kind, Note, Payload
from ftbus.events.event import Severity
from ftbus.events.models import Field

# A JOB_RECOVERING's condition is this, its wrapper's instance on the bus, "/" and its generation.
CONDITION_PREFIX = "recovery/"

FailureKind = Literal["fault", "death", "hang", "unreachable", "swap"]


class RecoveryStart(Note):
    """This says why a recovery has begun, and when it will be given up."""

    generation: int
    deadline: float  # on the bus's clock
    why: FailureKind = "death"
    job_can_cause: bool = True  # the failure may be the program's own doing
    coordinator: int = 0  # the rank or standby that has opened it


class ParkReport(Payload):
    """A rank or a standby has stopped working, and says what a plan can count on."""

    generation: int
    step: int | None = None  # the finished steps of the state that its program holds intact
    parked: bool = False  # its program has left its process group, and can join another
    needs_restart: bool = False  # its program has found that the job cannot go on in place
    usable: bool = True  # its chips can run a rank
    reached: int | None = None  # the last step that its program is known to have finished
    can_save: bool = False  # its program is parked, and can write a checkpoint alone
    refusal: str | None = None  # why it takes part in no recovery
    # Where it would serve the rendezvous as rank 0. No host means the one in MASTER_ADDR.
    host: str | None = None
    port: int | None = None


class RecoveryPlan(Note):
    """A plan says how the ranks go on. A rank that it does not mention stays where it is."""

    generation: int
    # With "checkpoint" the job cannot go on, and the rank `saver` saves `step` before all end.
    mode: Literal["in-place", "restart", "checkpoint"]
    step: int | None = None  # the highest that a rank holds; None in a restart
    standbys: dict[int, int] = Field(default_factory=dict)  # by the rank that each takes
    nodes: dict[int, str] = Field(default_factory=dict)  # where those ranks run from now on
    saver: int | None = None
    host: str | None = None  # of the new rendezvous, as in rank 0's report
    port: int | None = None
    reached: int | None = None  # the highest step that the job has ever reported
    stalls: int = 0  # the recoveries in a row, with this one, that no progress has come before


class Resumption(Note):
    """This says that a rank, or the whole job, has done what the plan asked."""

    generation: int
    step: int | None = None  # the first that was finished, if the program counts its steps


class RecoveryEnd(Note):
    """This says why a recovery ends without the job running again."""

    generation: int


JOB_RECOVERING = Kind(
    MPI_SPACE, "JOB_RECOVERING", Severity.WARNING, RecoveryStart, ANYONE,
    "These ranks have failed, and the job recovers. It is not moved before `deadline`.",
    guarded_everywhere=False,
)  # fmt: skip
RANK_PARKED = Kind(
    MPI_SPACE, "RANK_PARKED", Severity.INFO, ParkReport, ANYONE,
    "These ranks wait for a plan, in answer to `JOB_RECOVERING`. A later report replaces it.",
    guarded_everywhere=False,
)  # fmt: skip
RECOVERY_PLANNED = Kind(
    MPI_SPACE, "RECOVERY_PLANNED", Severity.INFO, RecoveryPlan, ANYONE,
    "How the job goes on: from which step, with which standbys, and where its ranks meet.",
    guarded_everywhere=False,
)  # fmt: skip
RANK_RESUMED = Kind(
    MPI_SPACE, "RANK_RESUMED", Severity.INFO, Resumption, ANYONE,
    "These ranks have finished a step since the plan, or have started if they count no steps.",
    guarded_everywhere=False,
)  # fmt: skip
JOB_RECOVERED = Kind(
    MPI_SPACE, "JOB_RECOVERED", Severity.INFO, Resumption, ANYONE,
    "Closes `JOB_RECOVERING`: every rank has resumed.",
    guarded_everywhere=False,
)  # fmt: skip
RECOVERY_ABANDONED = Kind(
    MPI_SPACE, "RECOVERY_ABANDONED", Severity.ERROR, RecoveryEnd, ANYONE,
    "Closes `JOB_RECOVERING`: the job ends as it would have without `--recover`.",
    guarded_everywhere=False,
)  # fmt: skip
RECOVERY_SUPERSEDED = Kind(
    MPI_SPACE, "RECOVERY_SUPERSEDED", Severity.INFO, RecoveryEnd, ANYONE,
    "Closes `JOB_RECOVERING`: another recovery has taken its place, or its coordinator is gone.",
    guarded_everywhere=False,
)  # fmt: skip
SWAP_REQUESTED = Kind(
    MPI_SPACE, "SWAP_REQUESTED", Severity.INFO, Note, ANYONE,
    "Asks a job to move these ranks to standbys at the end of a step, or these standbys to leave.",
    guarded_everywhere=False,
)  # fmt: skip

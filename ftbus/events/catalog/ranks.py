"""What ranks say, and what their agents say for them. The names are FTB's where it has one."""

from ftbus.events.catalog.kind import ANYONE, MPI_SPACE, Kind, Note, Payload
from ftbus.events.event import Severity


class Binding(Payload):
    devices: tuple[int, ...] = ()
    pid: int | None = None


RANK_BOUND = Kind(
    MPI_SPACE, "RANK_BOUND", Severity.INFO, Binding, ANYONE,
    "A guarded process runs these ranks on these chips. Its user owns the job meanwhile.",
)  # fmt: skip
RANK_LEFT = Kind(
    MPI_SPACE, "RANK_LEFT", Severity.INFO, Note, ANYONE,
    "Closes `RANK_BOUND`.",
)  # fmt: skip
FTB_MPI_PROCS_ABORTED = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_ABORTED", Severity.FATAL, Note, ANYONE,
    "These ranks aborted; `cause` is the event that made them.",
)  # fmt: skip
FTB_MPI_PROCS_DEAD = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_DEAD", Severity.ERROR, Note, ANYONE,
    "These ranks crashed. Their peers abort.",
)  # fmt: skip
FTB_MPI_PROCS_UNREACHABLE = Kind(
    MPI_SPACE, "FTB_MPI_PROCS_UNREACHABLE", Severity.ERROR, Note, ANYONE,
    "These ranks cannot be reached.",
)  # fmt: skip

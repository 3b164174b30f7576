"""These events are how a job's ranks find one that keeps the others waiting.

A rank's *work* is the time that it spends in a step outside its collectives. All ranks wait for the
slowest, so their steps take equally long, and only their work differs.
"""

from ftbus.events.catalog.kind import ANYONE, MPI_SPACE, Kind, Note, Payload
from ftbus.events.event import Severity

# A RANK_SLOW's condition is this, and its guard's instance on the bus.
CONDITION_PREFIX = "slow/"


class Timings(Payload):
    """This is one rank's work in its latest steps, for its peers to compare their own with."""

    rank: int
    generation: int = 0  # the last recovery before these steps
    asks: bool = False  # it begins a comparison, which the reference ranks answer
    steps: tuple[int, ...] = ()
    work_us: tuple[int, ...] = ()  # for each of `steps`


class Slowness(Note):
    """This says how much longer a rank works on a step than its peers do, and on which chips."""

    work_s: float
    peers_work_s: float
    step: int  # the last that was compared
    devices: tuple[int, ...] = ()


RANK_TIMED = Kind(
    MPI_SPACE, "RANK_TIMED", Severity.INFO, Timings, ANYONE,
    "A rank's latest timings. `ranks` are the reference ranks, with which its peers compare.",
    guarded_everywhere=False,
)  # fmt: skip
RANK_SLOW = Kind(
    MPI_SPACE, "RANK_SLOW", Severity.WARNING, Slowness, ANYONE,
    "This rank keeps its peers waiting, step after step. It is only reported, unless the job has"
    " set `swap_slow`.",
    guarded_everywhere=False,
)  # fmt: skip
RANK_SLOW_ENDED = Kind(
    MPI_SPACE, "RANK_SLOW_ENDED", Severity.INFO, Note, ANYONE,
    "Closes `RANK_SLOW`: the rank has caught up, or is gone.",
    guarded_everywhere=False,
)  # fmt: skip

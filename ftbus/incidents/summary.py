"""What is kept of an incident for 400 days, and the record of which times that is known for.

Stores keep these structs as arrays, so a new field goes last, with a default. Times are Unix
seconds on the bus's clock. What has not ended has an infinite end, so the summary of an open
incident stays true while nothing happens.
"""

from msgspec import Struct, field

RACK_LABEL = "rack"  # of an agent
KEPT_S = 400 * 86400.0  # a year, and the same month of the year before


class _StoredArray(Struct, array_like=True, gc=False):
    """The base of what is stored."""


class FaultSummary(_StoredArray):
    """One thing that went wrong in an incident, and where, as things were at that time."""

    code: str  # a fault's code, or a word for trouble that has none, such as "agent-lost"
    source: str
    level: str = ""  # a chip's level, or any other fault's impact
    node: str | None = None
    rack: str | None = None
    device: int | None = None
    die_id: str | None = None
    component: str = ""
    description: str = ""


class IdleChips(_StoredArray):
    """Some chips were lost for a period.

    If it is known which, `node` and `devices` say so, and an overlap with another incident's loss
    can then be counted once.
    """

    start: float
    end: float
    chips: int
    node: str | None = None
    devices: tuple[int, ...] = ()


class StoppedJob(_StoredArray):
    """A job that an incident stopped."""

    job: str  # empty for all those that a very wide incident has no room to list
    lost: list[IdleChips]
    recovered_in_s: list[float]  # for each stop after which the job ran again


class IncidentSummary(_StoredArray):
    """An incident, with all that `ftbus report` needs. docs/report.md defines the terms."""

    seq: int  # of the event that reported the first of `faults`
    began: float
    ended: float
    kind: str
    faults: list[FaultSummary]  # the worst comes first
    is_failure: bool  # of hardware, and it took chips out of service or stopped a job
    detect_s: float | None
    repair_s: float | None
    remedy: str  # the last that ftbus carried out with success, if any
    person: str  # why it needed a person, if it did
    out_of_service: list[IdleChips]
    jobs: list[StoppedJob]
    # Events of it were lost, or it had too many faults or jobs to list. Its chip-hours are whole
    # in the second case.
    is_partial: bool = False


class DataGap(Struct, frozen=True):
    """A period for which it is not known what incidents there were."""

    start: float
    end: float
    reason: str


class Coverage(Struct):
    """The time that the summaries are complete for: from `began` until `through`, but for gaps."""

    began: float | None = None  # None until the log has an event
    why_not_earlier: str = "before the bus's first event"
    through: float = 0.0
    gaps: list[DataGap] = field(default_factory=list)
    fleet_sizes: list[tuple[float, int]] = field(default_factory=list)  # nodes, from each time on

    def forget_before(self, time: float, reason: str) -> None:
        if self.began is not None and self.began < time:
            self.began, self.why_not_earlier = time, reason
            self.gaps = [each for each in self.gaps if each.end > time]
            del self.fleet_sizes[: max(0, sum(at <= time for at, _ in self.fleet_sizes) - 1)]

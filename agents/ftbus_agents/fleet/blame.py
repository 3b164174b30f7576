"""The one place that decides whether a fault is the doing of a job, and not of its chip.

A buggy kernel raises the same codes as a broken chip. Taking the chips for broken would isolate
healthy hardware wherever the job goes, and would move the job for ever. There are three rules:

1. A *burst*: one code on many chips of one job, at about the same time, is the job's doing. The
   repair controller publishes that verdict as JOB_BLAMED, and counts those faults against no chip.
2. A job with such a verdict in three attempts is not run again by the scheduler.
3. Nor is a job too small for a burst, if one code follows it over three nodes and spares others.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ftbus import catalog
from ftbus.health import Problem

resets = catalog.resets

STRIKES = 3
# Real faults come in bursts, so a job much larger than this does meet one code on three nodes
# within the hour by bad luck alone.
SMALL_JOB_CHIPS = 2
_FRESH_S = 30.0  # a fault that is older when it names a job was there before the job


class Sighting(NamedTuple):
    """One fault on one chip, and the event that shows it."""

    node: str
    target: catalog.resets.Target
    event_id: str


class Verdict(NamedTuple):
    """A job is to blame for one code, over a span of time: the content of a JOB_BLAMED."""

    job: str | None
    blame: catalog.resets.Blame

    def covers(self, job: str | None, code: str, moment: float) -> bool:
        # A fault's condition loses its job once the attempt has left the chip.
        same = code == self.blame.code and job in (None, self.job)
        return same and self.blame.since <= moment <= self.blame.until


def find_bursts(
    job: str, sightings: Iterable[Sighting], chips: int, window_s: float
) -> Iterator[tuple[Verdict, Sighting]]:
    """Apply rule 1 to the sightings of one code in one job.

    Each verdict comes with the first sighting of its burst.
    """
    in_order = sorted(sightings, key=lambda each: (each.target.since, each.node))
    while burst := _first_burst(in_order, chips, window_s):
        last = burst[-1].target
        blame = resets.Blame(
            code=last.code,
            chips=_count_chips(burst),
            nodes=len({each.node for each in burst}),
            since=last.since - window_s,
            until=last.since + window_s,
        )
        yield Verdict(job, blame), burst[0]
        in_order = [each for each in in_order if each.target.since > blame.until]


def _first_burst(in_order: list[Sighting], chips: int, window_s: float) -> list[Sighting]:
    """Return the sightings in the earliest window of time that has enough chips."""
    end = 0
    for start, first in enumerate(in_order):
        while end < len(in_order) and in_order[end].target.since <= first.target.since + window_s:
            end += 1
        if _count_chips(burst := in_order[start:end]) >= chips:
            return burst
    return []


def _count_chips(sightings: Iterable[Sighting]) -> int:
    return len({(each.node, each.target.device) for each in sightings})


def repeated_bursts(
    code: str, attempts: Iterable[Collection[Problem]], verdicts: Collection[Verdict]
) -> str:
    """Apply rule 2 to the faults that ended each attempt of a job. Returns the reason, or ""."""
    strikes = sum(
        any(
            verdict.covers(fault.event.job, code, fault.event.stored.timestamp())
            for fault in faults
            if fault.code == code
            for verdict in verdicts
        )
        for faults in attempts
    )
    if strikes < STRIKES:
        return ""
    return f"it has raised {code} on many chips in {STRIKES} attempts"


def is_suspect(fault: Problem) -> bool:
    """Whether the job that a fault names may have caused it."""
    return fault.job_can_cause and fault.age_s <= _FRESH_S


def code_follows_job(job: str, code: str, suspects: Iterable[Problem]) -> str:
    """Apply rule 3 to the first faults of all jobs' recent attempts. Returns the reason, or ""."""
    alike = [each.event for each in suspects if each.code == code]
    ours = {event.node for event in alike if event.job == job}
    theirs = {event.node for event in alike if event.job != job}
    if len(ours) < STRIKES or len(theirs) >= STRIKES:
        return ""
    return f"it has raised {code} on {len(ours)} nodes, one attempt after another"

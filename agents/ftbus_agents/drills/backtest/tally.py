"""What a replay counts and measures."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

from ftbus import Event, catalog
from ftbus_agents.drills.backtest.scenario import Scenario
from ftbus_agents.drills.backtest.site import START, Site

resets, scheduling = catalog.resets, catalog.scheduling

PERIODS = 120
_HOUR_S = 3600


class Loss(StrEnum):
    """What a job's chips do in place of work that is kept."""

    REDONE = "redone"  # work since the last checkpoint
    STOPPED = "stopped"  # on its chips, but dead or saving
    WAITING = "waiting"  # for chips
    RESTARTING = "restarting"


@dataclass(slots=True)
class Counts:
    faults: int = 0
    holds: int = 0
    resets: int = 0
    failed_resets: int = 0
    isolations: int = 0
    job_restarts: int = 0
    evacuations: int = 0
    breaker_trips: int = 0
    pages: int = 0
    interventions: int = 0


@dataclass(frozen=True, slots=True)
class Result:
    counts: Counts
    chip_hours_wanted: float
    chip_hours_lost_by: dict[Loss, float]
    node_hours_out: float
    # For each of PERIODS equal parts of the history.
    chip_hours_lost_in: list[float]
    nodes_out_in: list[float]  # on average

    @property
    def chip_hours_lost(self) -> float:
        return sum(self.chip_hours_lost_by.values())

    @property
    def goodput(self) -> float:
        return max(0.0, 1 - self.chip_hours_lost / self.chip_hours_wanted)


class Tally:
    def __init__(self, site: Site, scenario: Scenario) -> None:
        self.counts = Counts()
        self._site, self._scenario = site, scenario
        self._period_s = scenario.duration_s / PERIODS
        self._lost_by = dict.fromkeys(Loss, 0.0)
        self._lost_in, self._out_in = [0.0] * PERIODS, [0.0] * PERIODS
        self._held: set[str] = set()
        self._drained: set[str] = set()
        self._out_since: dict[str, float] = {}
        for kind, names in (
            (resets.RESET_DONE, ["resets"]),
            (resets.RESET_FAILED, ["resets", "failed_resets"]),
            (resets.DEVICE_ISOLATED, ["isolations"]),
            (scheduling.JOB_EVACUATE, ["evacuations"]),
            (catalog.bus.AUTOMATION_PAUSED, ["breaker_trips"]),
            (catalog.bus.OPERATOR_NEEDED, ["pages"]),
        ):
            site.on(kind, partial(self._count, names))
        site.on(scheduling.NODE_HELD, self._follow_holds)
        site.on(scheduling.NODE_RELEASED, self._follow_holds)

    def lose(self, loss: Loss, start: float, end: float) -> None:
        """One job's chips, for that time."""
        chips = self._scenario.job_chips
        self._lost_by[loss] += chips * (end - start) / _HOUR_S
        self._spread(self._lost_in, start, end, chips / _HOUR_S)

    def set_drained(self, node: str, drained: bool) -> None:
        (self._drained.add if drained else self._drained.discard)(node)
        self._follow_service(node)

    def result(self) -> Result:
        for since in self._out_since.values():
            self._spread(self._out_in, since, self._site.now, 1)
        scenario = self._scenario
        return Result(
            self.counts,
            scenario.jobs * scenario.job_chips * scenario.duration_s / _HOUR_S,
            self._lost_by,
            sum(self._out_in) / _HOUR_S,
            self._lost_in,
            [seconds / self._period_s for seconds in self._out_in],
        )

    def _count(self, names: Iterable[str], event: Event) -> None:
        # A node that answers after the controller's time-out tells of the same reset.
        if not (event.condition or "").startswith("timeout/"):
            for name in names:
                setattr(self.counts, name, getattr(self.counts, name) + 1)

    def _follow_holds(self, event: Event) -> None:
        assert event.node is not None
        holds = self._site.fleet.nodes[event.node].all(scheduling.NODE_HELD)
        by_people = (scheduling.OPERATOR_HOLD, scheduling.FOREIGN_HOLD)
        held = any(each.event.condition not in by_people for each in holds)
        self.counts.holds += held and event.node not in self._held
        (self._held.add if held else self._held.discard)(event.node)
        self._follow_service(event.node)

    def _follow_service(self, node: str) -> None:
        if node in self._held or node in self._drained:
            self._out_since.setdefault(node, self._site.now)
        elif node in self._out_since:
            self._spread(self._out_in, self._out_since.pop(node), self._site.now, 1)

    def _spread(self, periods: list[float], start: float, end: float, rate: float) -> None:
        start, end, size = start - START, end - START, self._period_s
        for at in range(int(start / size), min(int(end / size) + 1, PERIODS)):
            periods[at] += rate * max(0, min(end, (at + 1) * size) - max(start, at * size))

"""Counts what happens in a replay, and measures the chip-hours that it loses."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from ftbus import Event
from ftbus.events.catalog import bus, repairs, resets, scheduling
from ftbus.events.event import Role
from ftbus_agents.drills.backtest.scenario import Scenario
from ftbus_agents.drills.backtest.simulation import START, Simulation
from ftbus_agents.fleet.names import INCIDENT_RECORD, OPERATOR_HOLDS

PERIODS = 120  # the charts divide the history into this many equal parts
_HOUR_S = 3600


class LossCause(StrEnum):
    """What a job's chips were doing when they did no work that was kept."""

    REDONE = "redone"  # work since the last checkpoint
    STOPPED = "stopped"  # on its chips, but dead or saving
    WAITING = "waiting"  # for chips
    RESTARTING = "restarting"
    RECOVERING = "recovering"  # in place, on a spare
    SPARE = "spare"  # idle, in case the job has to recover


@dataclass(slots=True)
class Counts:
    """How often each thing happened. Its fields are keys of the JSON output."""

    faults: int = 0
    holds: int = 0
    resets: int = 0
    failed_resets: int = 0
    isolations: int = 0
    job_restarts: int = 0
    evacuations: int = 0
    breaker_trips: int = 0
    pages: int = 0
    interventions: int = 0  # steps taken by people
    reboots: int = 0  # and power cycles
    burn_ins: int = 0
    recoveries: int = 0
    nodes_flagged: int = 0  # times that a node became flagged for its incidents
    repeat_holds: int = 0  # and held for them


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """The figures of one finished replay."""

    counts: Counts
    chip_hours_wanted: float
    chip_hours_lost_by: dict[LossCause, float]
    node_hours_out: float
    # For each of PERIODS equal parts of the history.
    chip_hours_lost_in: list[float]
    nodes_out_in: list[float]  # on average

    @property
    def chip_hours_lost(self) -> float:
        return sum(self.chip_hours_lost_by.values())

    @property
    def goodput(self) -> float:
        """The share of the jobs' chip-hours that went into work that was kept."""
        return max(0.0, 1 - self.chip_hours_lost / self.chip_hours_wanted)


class Accounting:
    """The running totals of a replay.

    It counts events and holds by listening to the bus. The simulated jobs and operators report the
    rest to it.
    """

    def __init__(self, sim: Simulation, scenario: Scenario) -> None:
        self.counts = Counts()
        self._sim, self._scenario = sim, scenario
        self._period_s = scenario.duration_s / PERIODS
        self._lost_by = dict.fromkeys(LossCause, 0.0)
        self._lost_in, self._out_in = [0.0] * PERIODS, [0.0] * PERIODS
        self._published: Counter[str] = Counter()  # events, by name
        self._held: set[str] = set()  # nodes that ftbus holds
        self.drained: set[str] = set()  # nodes that a person has drained
        self._out_since: dict[str, float] = {}
        self._status: dict[str | None, str | None] = {}  # of the nodes that keep failing
        sim.on_any.append(self._count)
        sim.on(repairs.REPAIR_DONE, self._count_repair)
        sim.on(repairs.REPAIR_FAILED, self._count_repair)
        sim.on(resets.RESET_RECORDED, self._follow_flags)
        sim.on(resets.RESET_CLOSED, self._follow_flags)
        sim.on(scheduling.NODE_HELD, self._follow_holds)
        sim.on(scheduling.NODE_RELEASED, self._follow_holds)

    def lose(self, loss: LossCause, start: float, end: float, *, refund: bool = False) -> None:
        """Count one job's working chips, or its spare ones, as lost from `start` to `end`."""
        chips = self._scenario.spare_chips if loss is LossCause.SPARE else self._scenario.job_chips
        chips *= -1 if refund else 1
        self._lost_by[loss] += chips * (end - start) / _HOUR_S
        self._spread(self._lost_in, start, end, chips / _HOUR_S)

    def set_drained(self, node: str, drained: bool) -> None:
        (self.drained.add if drained else self.drained.discard)(node)
        self._update_service(node)

    def result(self) -> ReplayResult:
        """Close the accounts at the end of the history. Call it only once."""
        for since in self._out_since.values():
            self._spread(self._out_in, since, self._sim.now, 1)
        scenario, counts, published = self._scenario, self.counts, self._published
        counts.failed_resets = published[resets.RESET_FAILED.name]
        counts.resets = published[resets.RESET_DONE.name] + counts.failed_resets
        counts.isolations = published[resets.DEVICE_ISOLATED.name]
        counts.evacuations = published[scheduling.JOB_EVACUATE.name]
        counts.breaker_trips = published[bus.AUTOMATION_PAUSED.name]
        counts.pages = published[bus.OPERATOR_NEEDED.name]
        chips_wanted = scenario.jobs * (scenario.job_chips + scenario.spare_chips)
        return ReplayResult(
            counts,
            chips_wanted * scenario.duration_s / _HOUR_S,
            self._lost_by,
            sum(self._out_in) / _HOUR_S,
            self._lost_in,
            [seconds / self._period_s for seconds in self._out_in],
        )

    def _count(self, event: Event) -> None:
        # The controller reports a failure when a reset times out, and then the node answers too.
        if (name := event.name) != resets.RESET_FAILED.name or event.role != Role.CONTROLLER:
            self._published[name] += 1

    def _count_repair(self, event: Event) -> None:
        if event.role == Role.AGENT:
            self.counts.burn_ins += (is_burn_in := event.payload["remedy"] == "burn-in")
            self.counts.reboots += not is_burn_in

    def _follow_flags(self, event: Event) -> None:
        if event.condition == INCIDENT_RECORD:
            before = self._status.get(event.node)
            status = event.payload.get("node", {}).get("status")
            self.counts.nodes_flagged += bool(status and not before)
            self.counts.repeat_holds += status == "held" and before != "held"
            self._status[event.node] = status

    def _follow_holds(self, event: Event) -> None:
        assert event.node is not None
        holds = self._sim.fleet.nodes[event.node].all(scheduling.NODE_HELD)
        held = any(
            not OPERATOR_HOLDS.has(each.event) and each.event.condition != scheduling.FOREIGN_HOLD
            for each in holds
        )
        self.counts.holds += held and event.node not in self._held
        (self._held.add if held else self._held.discard)(event.node)
        self._update_service(event.node)

    def _update_service(self, node: str) -> None:
        """Start or stop the clock of a node's time out of service."""
        if node in self._held or node in self.drained:
            self._out_since.setdefault(node, self._sim.now)
        elif node in self._out_since:
            self._spread(self._out_in, self._out_since.pop(node), self._sim.now, 1)

    def _spread(self, periods: list[float], start: float, end: float, rate: float) -> None:
        """Add `rate` for each second from `start` to `end` to the periods that they fall in."""
        start, end, size = start - START, end - START, self._period_s
        for at in range(int(start / size), min(int(end / size) + 1, PERIODS)):
            periods[at] += rate * max(0, min(end, (at + 1) * size) - max(start, at * size))

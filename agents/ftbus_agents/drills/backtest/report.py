"""Presents a finished backtest: its figures as rows for people, and as JSON."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from ftbus.cli.text import span
from ftbus_agents.drills.backtest.accounting import LossCause, ReplayResult
from ftbus_agents.drills.backtest.configuration import BUILTIN, Configuration
from ftbus_agents.drills.backtest.scenario import Scenario
from ftbus_agents.drills.backtest.statements import statements
from ftbus_agents.drills.trace import DAY_S
from ftbus_agents.fleet.selector import Selector
from ftbus_agents.repair.settings import ResetSettings
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings

LOSSES = {
    LossCause.REDONE: "work done again",
    LossCause.STOPPED: "dead or saving",
    LossCause.WAITING: "waiting for chips",
    LossCause.RESTARTING: "restarting",
    LossCause.RECOVERING: "recovering in place",
    LossCause.SPARE: "idle spares",
}
_OF_RECOVERY = (LossCause.RECOVERING, LossCause.SPARE)


class ComparedRun(NamedTuple):
    """A configuration, with the result of its replay."""

    configuration: Configuration
    result: ReplayResult


class FigureRow(NamedTuple):
    """One figure in the table that compares the two configurations."""

    label: str
    cells: tuple[str, str, str]  # each run's figure, and the change
    is_part: bool  # of the row above


@dataclass(frozen=True, slots=True)
class BacktestReport:
    """The two replays of one scenario, side by side."""

    source: str  # the name of the history's file
    scenario: Scenario
    runs: tuple[ComparedRun, ComparedRun]

    @property
    def faulty_nodes(self) -> int:
        return len({each.node for each in self.scenario.faults})

    @property
    def names(self) -> list[str]:
        return [each.configuration.name for each in self.runs]

    @property
    def headline(self) -> str:
        scenario = self.scenario
        return (
            f"{self.source}: {len(scenario.faults):,} faults on {self.faulty_nodes:,} of "
            f"{len(scenario.inventories):,} nodes, in {span(scenario.duration_s)}."
        )

    @property
    def losses(self) -> list[LossCause]:
        recover = self.scenario.assumptions.recover
        return [each for each in LossCause if recover or each not in _OF_RECOVERY]

    def rows(self) -> list[FigureRow]:
        row = self._row
        return [
            row("goodput, %", lambda each: 100 * each.goodput, digits=3),
            row("chip-hours lost", lambda each: each.chip_hours_lost),
            *(self._loss_row(loss) for loss in self.losses),
            row("node-hours out of service", lambda each: each.node_hours_out),
            row("faults", lambda each: each.counts.faults, digits=0),
            row("holds", lambda each: each.counts.holds, digits=0),
            row("resets", lambda each: each.counts.resets, digits=0),
            row("failed", lambda each: each.counts.failed_resets, digits=0, is_part=True),
            row("chips isolated", lambda each: each.counts.isolations, digits=0),
            row("reboots", lambda each: each.counts.reboots, digits=0),
            row("burn-ins", lambda each: each.counts.burn_ins, digits=0),
            row("nodes flagged", lambda each: each.counts.nodes_flagged, digits=0),
            row("held for it", lambda each: each.counts.repeat_holds, digits=0, is_part=True),
            row("recoveries in place", lambda each: each.counts.recoveries, digits=0),
            row("job restarts", lambda each: each.counts.job_restarts, digits=0),
            row("evacuations", lambda each: each.counts.evacuations, digits=0),
            row("breaker trips", lambda each: each.counts.breaker_trips, digits=0),
            row("pages from ftbus", lambda each: each.counts.pages, digits=0),
            row("steps taken by people", lambda each: each.counts.interventions, digits=0),
        ]

    def _loss_row(self, loss: LossCause) -> FigureRow:
        return self._row(LOSSES[loss], lambda each: each.chip_hours_lost_by[loss], is_part=True)

    def _row(
        self,
        label: str,
        of: Callable[[ReplayResult], float],
        *,
        digits: int = 1,
        is_part: bool = False,
    ) -> FigureRow:
        first, second = (round(of(each.result), digits) for each in self.runs)
        change = f"{second - first:+,.{digits}f}" if first != second else ""
        return FigureRow(label, (f"{first:,.{digits}f}", f"{second:,.{digits}f}", change), is_part)

    def as_json(self) -> dict[str, Any]:
        scenario = self.scenario
        return {
            "trace": self.source,
            "format": scenario.history.format,
            "days": scenario.duration_s / DAY_S,
            "counts": {
                "faults": len(scenario.faults),
                "faulty_nodes": self.faulty_nodes,
                "nodes": len(scenario.inventories),
                "chips": scenario.chips,
            },
            "seen_by": scenario.seen_by,
            "assumptions": [each._asdict() for each in statements(scenario)],
            "configurations": [_as_json(*each) for each in self.runs],
        }


def _as_json(configuration: Configuration, result: ReplayResult) -> dict[str, Any]:
    return {
        "name": configuration.name,
        "settings": settings_of(configuration),
        "counts": asdict(result.counts),
        "goodput": round(result.goodput, 9),
        "chip_hours_wanted": round(result.chip_hours_wanted, 3),
        "chip_hours_lost": round(result.chip_hours_lost, 3),
        "chip_hours_lost_by": {
            loss.value: round(hours, 3) for loss, hours in result.chip_hours_lost_by.items()
        },
        "node_hours_out": round(result.node_hours_out, 3),
    }


def settings_of(configuration: Configuration) -> dict[str, str]:
    """Return, for each daemon, the flags that would give it this configuration."""
    policy, scheduler = configuration.policy_path, configuration.scheduler
    agent = [f"--policy {policy}"] * bool(policy) + ["--observe"] * (not configuration.guards_act)
    agent += [f"--health {configuration.health_path}"] * bool(configuration.health)
    usual = SchedulerSettings(act=configuration.backend == BUILTIN)
    scheduling = [f"--backend {configuration.backend}", *_changed(scheduler, usual)]
    return {
        "agent": " ".join(agent),
        "reset-controller": " ".join(_changed(configuration.reset, ResetSettings())),
        "scheduler": " ".join(scheduling),
    }


# The settings whose flag is not simply their name.
_FLAGS = {"scheduler": "no-scheduler", "evacuation_s": "evacuation-timeout"}


def _changed(settings: ResetSettings | SchedulerSettings, defaults: object) -> list[str]:
    """Return the flags for the settings that differ from the defaults."""
    flags = []
    for name in (each.name for each in fields(settings)):
        if (value := getattr(settings, name)) != getattr(defaults, name):
            flag = "--" + _FLAGS.get(name, name.removesuffix("_s").replace("_", "-"))
            flags.append(flag if isinstance(value, bool) else f"{flag} {_as_typed(value)}")
    return flags


def _as_typed(value: Selector | frozenset[str] | str | float) -> str:
    if isinstance(value, Selector):
        return value.text
    if isinstance(value, frozenset):
        return ",".join(sorted(value))
    return value if isinstance(value, str) else f"{value:.10g}"

"""Tries the rules on what a source reads from a saved file."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ftbus.events.catalog.node import NodeFault
from ftbus_agents.host.engine import FaultChange, RuleEngine, worst_first
from ftbus_agents.host.rules import RuleBook
from ftbus_agents.host.source import HostReport, Symptom

_HISTORY_KEPT = 10_000


@dataclass(slots=True)
class ScanResult:
    """What an agent would have made of a file."""

    open: list[NodeFault] = field(default_factory=list)  # at the file's end, worst first
    history: list[FaultChange] = field(default_factory=list)  # oldest first
    kills: list[Symptom] = field(default_factory=list)  # told to a job, and no fault of the node
    left_out: int = 0  # of those two lists, for their length
    unreadable: dict[str, str] = field(default_factory=dict)


def replay(source: str, reports: Iterable[HostReport], rules: RuleBook) -> ScanResult:
    """Run the rules over the reports of `HostSource.scan`, by the file's own clock."""
    engine, result, now = RuleEngine(rules, snapshot=True), ScanResult(), 0.0
    for report in reports:
        stated = [*(symptom.time for symptom in report.symptoms), report.time]
        times = [time for time in stated if time is not None]
        changes = []
        if report.new_boot:
            changes += engine.reboot(max(now, min(times, default=now)))
        now = max([now, *times])
        changes += engine.observe(source, report, now)
        kills = [symptom for symptom in report.symptoms if symptom.victim]
        if len(result.history) + len(result.kills) < _HISTORY_KEPT:
            result.history += sorted(changes, key=lambda change: change.time)
            result.kills += kills
        else:
            result.left_out += len(changes) + len(kills)
        result.unreadable |= report.unreadable
    result.open = worst_first(engine.faults().values())
    return result

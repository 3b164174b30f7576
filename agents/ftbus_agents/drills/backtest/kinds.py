"""Says what kind of fault each description of an InfiniteHBD trace stands for.

The trace is of a GPU fleet, and has only words. The table here is model-labelled, and has been
checked against no hardware. The report states it as an assumption.
"""

import re
from functools import cache
from typing import NamedTuple

from ftbus.events.catalog.node import Impact, NodeFault
from ftbus_agents.host.registry import rules_of_all_sources
from ftbus_agents.host.rules import HealthRule, RuleBook

CHIPS, CHECKS, BURN_IN, HEARTBEAT, NO_SOURCE = "chips", "checks", "burn-in", "heartbeat", "none"


class FaultKind(NamedTuple):
    """Who would have seen a fault, as what, and what it does to a job that is on its node."""

    source: str
    code: str = ""  # of its NODE_FAULT
    component: str = ""
    stops_jobs: bool | None = False  # None: as the built-in policy says of the chip's code
    on_chip: bool = False  # a chip has a code for it too


_OF_A_CHIP = FaultKind(CHIPS, stops_jobs=None, on_chip=True)
# The first pattern that is found in "class: description" decides.
_KINDS = {
    r"stress test|bandwidth low|silent data": FaultKind(BURN_IN),
    r"^nic: .*link width": FaultKind("sysfs", "pcie/narrow", "pci/nic"),
    r"link width|riser": FaultKind("sysfs", "pcie/narrow", "pci/slot"),
    r"^gpu:": _OF_A_CHIP,
    r"cable: link down": FaultKind("links", "link/down", "link/roce", None, on_chip=True),
    r"optical module": FaultKind("links", "link/optics", "link/roce"),
    r"^nic: .*speed": FaultKind("sysfs", "nic/slow", "nic/port"),
    r"^nic: .*lost": FaultKind("sysfs", "device/missing", "pci/nic", stops_jobs=True),
    r"^nic: .*gid": FaultKind(CHECKS, stops_jobs=True),  # no built-in source reads the GID table
    r"^fan: redundancy": FaultKind("bmc", "bmc/redundancy-lost", "fan"),
    r"^fan:": FaultKind("bmc", "bmc/failed/fan", "fan"),
    r"^power supply: redundancy": FaultKind("bmc", "bmc/redundancy-lost", "power"),
    r"^power supply:": FaultKind("bmc", "bmc/failed/power", "power"),
    r"battery": FaultKind("bmc", "bmc/warning", "battery"),
    r"^motherboard:": FaultKind("bmc", "bmc/failed/board", "board", stops_jobs=True),
    r"^raid card:": FaultKind("bmc", "bmc/corrected", "bus"),
    r"^cpu: machine check": FaultKind("kernel", "cpu/uncorrected", "cpu", stops_jobs=True),
    r"^cpu:": FaultKind("bmc", "bmc/failed/processor", "cpu"),
    r"^file system: .*readonly": FaultKind("mounts", "filesystem/read-only", "filesystem", True),
    r"^file system:": FaultKind("kernel", "disk/io-error", "disk", stops_jobs=True),
    r"^firmware:|^software tool:": FaultKind(CHECKS),
    r"kernel panic|server down": FaultKind(HEARTBEAT, stops_jobs=True),
    r"^change:|^test:": FaultKind(NO_SOURCE),  # planned work
    r"unknown error$|^training task": FaultKind(NO_SOURCE, stops_jobs=True),
}


@cache
def kind_of(description: str) -> FaultKind | None:
    """Return None for words that the table does not know."""
    text = description.lower()
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, text)), None)


@cache
def builtin_rules() -> RuleBook:
    return RuleBook(rules_of_all_sources())


def finding_of(kind: FaultKind, description: str, device: int | None) -> NodeFault | None:
    """Return what the kind's source would report, once the fault has reached its worst rule."""
    if not (kind.code or kind.source == CHECKS):
        return None
    found = NodeFault(
        source=kind.source,
        component=kind.component or "check",
        code=kind.code or "check",
        impact=Impact.HOLD,
        description=description[:200],
        device=device,
    )
    return graded(found, builtin_rules().grading(kind.code)[0]) if kind.code else found


def graded(fault: NodeFault, rule: HealthRule) -> NodeFault:
    grade = {"impact": rule.grade, "remedy": rule.remedy, "closes_by": rule.closes_by[0]}
    return fault.model_copy(update={**grade, "shared": rule.shared or fault.shared})

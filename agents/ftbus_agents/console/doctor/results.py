"""Grades the facts that doctor has gathered, and says how to mend what fails. No I/O."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ftbus import catalog
from ftbus.cli.text import span
from ftbus.hostlist import ranges
from ftbus_agents.console.broker import CONTROLLERS, BrokerStatus
from ftbus_agents.console.phrases import counted, describe
from ftbus_agents.fleet.names import UNREADABLE_WARNING
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.npu.driver.environment import AGENT_UNPRIVILEGED, HOW_TO_BE_PRIVILEGED
from ftbus_agents.npu.observations import ChipsFound, Observation, ProbeFailed

_MOST_SKEW_S = 2.0
_MOST_WARNINGS = 5
_LEAST_FREE_BYTES, _LITTLE_FREE_BYTES = 64 * 2**20, 2**30
_MEND_DRIVER = "check that `npu-smi info` works for the agent's user; see docs/reference/dcmi.md"


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The outcome of one check. Its fields are the keys of the `--json` output."""

    check: str
    result: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    remedy: str = ""


def grade_clock(before: float, broker_time: float, after: float) -> CheckResult:
    """Compare the broker's clock with ours, which was read before and after it.

    Only a time outside those two readings counts, so a slow answer is never taken for skew.
    """
    skew = max(before - broker_time, 0) + min(after - broker_time, 0)
    if abs(skew) <= _MOST_SKEW_S:
        return CheckResult(
            "clock", "ok", f"within {span(abs(skew) + after - before)} of the broker's"
        )
    detail = f"{span(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the broker's"
    return CheckResult("clock", "failed", detail, "run chrony or another NTP client on both hosts")


def grade_free_space(folder: Path, free_bytes: int) -> CheckResult:
    detail = f"{free_bytes / 2**30:,.2f} GiB free for {folder}"
    if free_bytes >= _LITTLE_FREE_BYTES:
        return CheckResult("disk", "ok", detail)
    remedy = "free some space there, or give the daemon --data on a larger disk"
    return CheckResult(
        "disk", "failed" if free_bytes < _LEAST_FREE_BYTES else "warning", detail, remedy
    )


def grade_store(broker: BrokerStatus) -> CheckResult:
    if broker.disk_full:
        remedy = "free some space on its host, or lower --retain-size; it resumes by itself"
        return CheckResult(
            "store", "failed", "the broker's disk is full: it takes no events", remedy
        )
    return CheckResult("store", "ok", f"the broker keeps {broker.store_bytes / 2**20:,.1f} MiB")


def grade_sources(node: NodeState) -> list[CheckResult]:
    """Name each source of the node's health that its agent cannot read, and any limit on them."""
    remedy = "run `ftbus health check` on the health file, as root; or leave the source out of it"
    failures = (each.payload for each in node.all(catalog.node.SOURCE_FAILED))
    found = [
        CheckResult("health", "warning", f"{each.source} cannot read: {each.reason}", remedy)
        for each in failures
    ]
    if at_most := node.inventory and node.inventory.at_most:
        detail = f"no fault of the node but a chip's code gets an impact above {at_most}"
        remedy = "create the file that --health names, or take at_most out of it; then send SIGHUP"
        found.append(CheckResult("health", "warning", detail, remedy))
    return found


def grade_controllers(broker: BrokerStatus) -> CheckResult:
    if absent := [name for name, holder in broker.controllers().items() if holder is None]:
        detail = "; ".join(f"no {name} is running, so {CONTROLLERS[name]}" for name in absent)
        remedy = "start " + " and ".join(f"`ftbus {name}`" for name in absent)
        return CheckResult("controllers", "warning", detail, remedy)
    return CheckResult("controllers", "ok", "a scheduler and a reset controller hold their leases")


def grade_scheduler_warnings(fleet: Fleet, node: str) -> list[CheckResult]:
    """Pass on the scheduler's warnings. Only one about this node, or about all, is a failure."""
    found = []
    for each in fleet.all(catalog.scheduling.SCHEDULER_WARNING):
        failed = each.event.node == node or UNREADABLE_WARNING.has(each.event)
        remedy = each.payload.remedy or "see the scheduler's log"
        result: Literal["failed", "warning"] = "failed" if failed else "warning"
        # The nodes with no agent come before other agents, as one of them may be this node.
        place = (not failed, each.event.node is not None)
        found.append((place, CheckResult("scheduler", result, each.payload.reason, remedy)))
    return [each for _, each in sorted(found, key=lambda pair: pair[0])[:_MOST_WARNINGS]]


def grade_reported_chips(node: NodeState) -> CheckResult:
    """Grade the driver by what the agent has published, so that it is not loaded twice."""
    if node.in_maintenance:
        remedy = f"after the work, run: ftbus node release {shlex.quote(node.name)} --maintenance"
        return CheckResult(
            "driver", "warning", f"{node.name} is in maintenance: not loaded", remedy
        )
    if failures := [describe(each.event) for each in node.problems if each.kind == "probe"]:
        return CheckResult("driver", "failed", "; ".join(failures), _MEND_DRIVER)
    if node.inventory is None or not node.ready:
        remedy = "wait a moment, then see the agent's log"
        return CheckResult("driver", "warning", "the agent has not reported its chips yet", remedy)
    chips = _chips(node.inventory.chips) + ", simulated" * node.inventory.simulated
    return CheckResult("driver", "ok", f"the agent reads {chips}")


def grade_probed_chips(observations: Sequence[Observation]) -> CheckResult:
    """Grade the driver by what doctor's own worker read from it."""
    if failures := [each for each in observations if isinstance(each, ProbeFailed)]:
        detail = "; ".join(f"{each.call}: {each.reason}" for each in failures)
        return CheckResult("driver", "failed", detail, _MEND_DRIVER)
    lists = [each.chips for each in observations if isinstance(each, ChipsFound)]
    if not lists or not lists[-1]:
        return CheckResult("driver", "failed", "libdcmi lists no chips", _MEND_DRIVER)
    return CheckResult("driver", "ok", f"libdcmi lists {_chips(lists[-1])}")


def grade_unprivileged(why: str) -> list[CheckResult]:
    """Report that doctor itself runs where the driver must not be opened."""
    return [
        CheckResult("driver", "warning", "not opened, since that would take the chips from jobs"),
        CheckResult("permissions", "failed", why, HOW_TO_BE_PRIVILEGED),
    ]


def grade_permissions(
    who: str, uid: int, closed_devices: Sequence[Path] = (), chips: Sequence[catalog.npu.Chip] = ()
) -> CheckResult:
    if any(chip.cannot_reset == AGENT_UNPRIVILEGED for chip in chips):
        detail = f"{AGENT_UNPRIVILEGED}: it keeps the chips from jobs' containers, and resets none"
        return CheckResult("permissions", "failed", detail, HOW_TO_BE_PRIVILEGED)
    if closed_devices:
        remedy = "run the agent as root, or add its user to the group that owns the device"
        return CheckResult(
            "permissions", "failed", f"{who} cannot open {closed_devices[0]}", remedy
        )
    if uid != 0:
        detail = f"{who} is not root, so it can read chips but not reset them"
        return CheckResult("permissions", "warning", detail, "run the agent as root")
    if why := next((chip.cannot_reset for chip in chips if chip.cannot_reset), None):
        devices = ranges(sorted({chip.device for chip in chips if chip.cannot_reset == why}))
        remedy = "see docs/reference/dcmi.md; until then, a fault that needs a reset pages a person"
        return CheckResult("permissions", "warning", f"no reset of chip {devices}: {why}", remedy)
    return CheckResult("permissions", "ok", f"{who} is root, as resets need")


def _chips(chips: Sequence[catalog.npu.Chip]) -> str:
    return f"{counted(len(chips), 'chip')} ({', '.join(sorted({each.family for each in chips}))})"

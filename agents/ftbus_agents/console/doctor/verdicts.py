"""What doctor makes of the facts that it has gathered. No I/O."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ftbus import catalog
from ftbus.cli.text import span
from ftbus_agents.console.phrases import counted, phrase
from ftbus_agents.console.summary import CONTROLLERS, Broker
from ftbus_agents.fleet.state import NodeState
from ftbus_agents.npu.observations import ChipsFound, Observation, ProbeFailed

_MOST_SKEW_S = 2.0
_LEAST_FREE_BYTES, _LITTLE_FREE_BYTES = 64 * 2**20, 2**30
MEND_DRIVER = "check that `npu-smi info` works for the agent's user; see docs/dcmi.md"


@dataclass(frozen=True, slots=True)
class Verdict:
    check: str
    result: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    remedy: str = ""


def of_clock(before: float, brokers: float, after: float) -> Verdict:
    """The broker read its clock between our two readings, so a slow answer is never skew."""
    skew = max(before - brokers, 0) + min(after - brokers, 0)
    if abs(skew) <= _MOST_SKEW_S:
        return Verdict("clock", "ok", f"within {span(abs(skew) + after - before)} of the broker's")
    detail = f"{span(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the broker's"
    return Verdict("clock", "failed", detail, "run chrony or another NTP client on both hosts")


def of_space(folder: Path, free_bytes: int) -> Verdict:
    detail = f"{free_bytes / 2**30:,.2f} GiB free for {folder}"
    if free_bytes >= _LITTLE_FREE_BYTES:
        return Verdict("disk", "ok", detail)
    remedy = "free some space there, or give the daemon --data on a larger disk"
    return Verdict(
        "disk", "failed" if free_bytes < _LEAST_FREE_BYTES else "warning", detail, remedy
    )


def of_store(broker: Broker) -> Verdict:
    if broker.disk_full:
        remedy = "free some space on its host, or lower --retain-size; it resumes by itself"
        return Verdict("store", "failed", "the broker's disk is full: it takes no events", remedy)
    return Verdict("store", "ok", f"the broker keeps {broker.store_bytes / 2**20:,.1f} MiB")


def of_controllers(broker: Broker) -> Verdict:
    if absent := [name for name, holder in broker.controllers().items() if holder is None]:
        detail = "; ".join(f"no {name} is running, so {CONTROLLERS[name]}" for name in absent)
        remedy = "start " + " and ".join(f"`ftbus {name}`" for name in absent)
        return Verdict("controllers", "warning", detail, remedy)
    return Verdict("controllers", "ok", "a scheduler and a reset controller hold their leases")


def of_reported_chips(node: NodeState) -> Verdict:
    """From what the agent has published, so that the driver is not loaded a second time."""
    if node.in_maintenance:
        remedy = f"after the work, run: ftbus node release {shlex.quote(node.name)}"
        return Verdict("driver", "warning", f"{node.name} is in maintenance: not loaded", remedy)
    if failures := node.all(catalog.npu.NPU_PROBE_FAILED):
        detail = "; ".join(phrase(each.event, each.payload) for each in failures)
        return Verdict("driver", "failed", detail, MEND_DRIVER)
    if node.inventory is None or not node.ready:
        remedy = "wait a moment, then see the agent's log"
        return Verdict("driver", "warning", "the agent has not reported its chips yet", remedy)
    chips = _chips(node.inventory.chips) + ", simulated" * node.inventory.simulated
    return Verdict("driver", "ok", f"the agent reads {chips}")


def of_probed_chips(observations: Sequence[Observation]) -> Verdict:
    if failures := [each for each in observations if isinstance(each, ProbeFailed)]:
        detail = "; ".join(f"{each.call}: {each.reason}" for each in failures)
        return Verdict("driver", "failed", detail, MEND_DRIVER)
    lists = [each.chips for each in observations if isinstance(each, ChipsFound)]
    if not lists or not lists[-1]:
        return Verdict("driver", "failed", "libdcmi lists no chips", MEND_DRIVER)
    return Verdict("driver", "ok", f"libdcmi lists {_chips(lists[-1])}")


def of_rights(who: str, uid: int, closed_devices: Sequence[Path] = ()) -> Verdict:
    if closed_devices:
        remedy = "run the agent as root, or add its user to the group that owns the device"
        return Verdict("permissions", "failed", f"{who} cannot open {closed_devices[0]}", remedy)
    if uid != 0:
        detail = f"{who} is not root, so it can read chips but not reset them"
        return Verdict("permissions", "warning", detail, "run the agent as root")
    return Verdict("permissions", "ok", f"{who} is root, as resets need")


def _chips(chips: Sequence[catalog.npu.Chip]) -> str:
    return f"{counted(len(chips), 'chip')} ({', '.join(sorted({each.family for each in chips}))})"

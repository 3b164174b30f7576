"""Our two marks on a node, a taint and a condition: how to read, make and undo them."""

from datetime import datetime
from typing import Any

from lightkube.models.core_v1 import NodeCondition
from lightkube.resources.core_v1 import Node

from ftbus_agents.scheduler.core.cluster import Host

TAINT = "ftbus/held"
CONDITION = "FtbusHeld"

Patch = dict[str, Any]


def read_node(node: Node) -> tuple[str, Host]:
    assert node.metadata and node.metadata.name
    ours, ready = _condition(node, CONDITION), _condition(node, "Ready")
    tainted = any(each["key"] == TAINT for each in _taints(node))
    whole = _taint() in _taints(node) and ours is not None and ours.status == "True"
    return node.metadata.name, Host(
        # Half a hold bars no chip. The core then has it made whole, or undone.
        held=(ours.message or "") if ours and whole else "" if ours or tainted else None,
        held_devices=frozenset() if not whole and (ours or tainted) else None,
        # Others' taints do not count: jobs tolerate those that reserve a node for them.
        foreign="cordoned" if node.spec and node.spec.unschedulable else None,
        down=ready is not None and ready.status == "Unknown",
    )


def taint_patch(node: Node, *, held: bool) -> Patch | None:
    """A patch replaces all taints, so it is good only for the version that was read."""
    assert node.metadata
    taints = _taints(node)
    ours, wanted = [each for each in taints if each["key"] == TAINT], [_taint()] if held else []
    if ours == wanted:
        return None
    return {
        "metadata": {"resourceVersion": node.metadata.resourceVersion},
        "spec": {"taints": [each for each in taints if each not in ours] + wanted},
    }


def condition_patch(node: Node, reason: str | None, now: datetime) -> Patch | None:
    """A strategic patch, which leaves other conditions alone. With no reason, ours is removed."""
    ours = _condition(node, CONDITION)
    if reason is None:
        removal = {"type": CONDITION, "$patch": "delete"}
        return {"status": {"conditions": [removal]}} if ours else None
    held = ours is not None and ours.status == "True"
    if held and ours and ours.message == reason:
        return None
    condition = {"type": CONDITION, "status": "True", "reason": "NodeHeld", "message": reason}
    times = ["lastHeartbeatTime"] if held else ["lastHeartbeatTime", "lastTransitionTime"]
    stamp = now.strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"status": {"conditions": [condition | dict.fromkeys(times, stamp)]}}


def _taint() -> Patch:
    return {"key": TAINT, "effect": "NoSchedule"}


def _taints(node: Node) -> list[Patch]:
    return [each.to_dict() for each in (node.spec and node.spec.taints) or ()]


def _condition(node: Node, kind: str) -> NodeCondition | None:
    conditions = (node.status and node.status.conditions) or ()
    return next((each for each in conditions if each.type == kind), None)

"""Reads Node objects, and builds the patches that hold and release them. No I/O.

A hold has two parts: a taint, which keeps new pods away, and a node condition, which gives the
reason. They are separate writes, so a crash can leave one without the other.
"""

from datetime import datetime
from typing import Any, NamedTuple

from lightkube.models.core_v1 import NodeCondition
from lightkube.resources.core_v1 import Node

from ftbus_agents.scheduler.core.cluster import Host
from ftbus_agents.scheduler.kubernetes.pods import includes_chips

TAINT = "ftbus/held"
CONDITION = "FtbusHeld"

Patch = dict[str, Any]

_OUR_TAINT = {"key": TAINT, "effect": "NoSchedule"}


class CachedNode(NamedTuple):
    """What the scheduler keeps of a node."""

    name: str
    host: Host
    has_chips: bool  # a device plugin has reported some

    @classmethod
    def of(cls, node: Node) -> "CachedNode":
        return cls(*read_node(node), includes_chips(node.status.capacity if node.status else None))


def read_node(node: Node) -> tuple[str, Host]:
    """Return the node's name, and the node as the scheduler's core sees it."""
    assert node.metadata and node.metadata.name
    ours, ready = _condition(node, CONDITION), _condition(node, "Ready")
    tainted = any(each["key"] == TAINT for each in _taints(node))
    complete = _OUR_TAINT in _taints(node) and ours is not None and ours.status == "True"
    # Half a hold bars no chip. The core then has it completed, or undone.
    partial = not complete and (ours or tainted)
    return node.metadata.name, Host(
        held="" if partial else (ours.message or "") if ours else None,
        held_devices=frozenset() if partial else None,
        # Others' taints do not count: jobs tolerate those that reserve a node for them.
        foreign="cordoned" if node.spec and node.spec.unschedulable else None,
        down=ready is not None and ready.status == "Unknown",
    )


def taint_patch(node: Node, *, held: bool) -> Patch | None:
    """Build the merge patch that adds or removes our taint, or None if nothing would change.

    The patch replaces all taints, so it is valid only for the resourceVersion that was read.
    """
    assert node.metadata
    taints = _taints(node)
    ours, wanted = [each for each in taints if each["key"] == TAINT], [_OUR_TAINT] if held else []
    if ours == wanted:
        return None
    return {
        "metadata": {"resourceVersion": node.metadata.resourceVersion},
        "spec": {"taints": [each for each in taints if each not in ours] + wanted},
    }


def condition_patch(node: Node, reason: str | None, now: datetime) -> Patch | None:
    """Build the patch that sets our condition or removes it, or None if nothing would change.

    It is a strategic merge patch, which leaves other conditions alone.
    """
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


def _taints(node: Node) -> list[Patch]:
    return [each.to_dict() for each in (node.spec and node.spec.taints) or ()]


def _condition(node: Node, kind: str) -> NodeCondition | None:
    conditions = (node.status and node.status.conditions) or ()
    return next((each for each in conditions if each.type == kind), None)

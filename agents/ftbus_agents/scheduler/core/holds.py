"""Which chips take no new work, and when a reset group is drained."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ftbus import Draft, Event, catalog
from ftbus.hostlist import ranges
from ftbus_agents.fleet.state import Fleet, derived_from
from ftbus_agents.scheduler.core.cluster import HoldNode, ReleaseNode
from ftbus_agents.scheduler.core.round import Round

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling

_OURS = (
    "hold/fault/",
    "hold/reset/",
    "hold/isolated/",
    "hold/probe/",
    "hold/stuck/",
    "hold/unready",
)
_GROUP_LEVELS = (npu.Level.FREE_RESTART_NPU, npu.Level.RESTART_NPU)
_REASON_CHARS = 200
_UNPRINTABLE = re.compile(r"[^ -~]")


class Bar(NamedTuple):
    """One reason to start nothing on some chips of a node."""

    node: str
    condition: str
    reason: str
    devices: tuple[int, ...] | None  # None: the whole node
    cause: str  # an event's id


@derived_from(
    npu.NPU_FAULT, npu.NPU_INVENTORY, npu.NPU_PROBE_FAILED, resets.RESET_REQUESTED,
    resets.DEVICE_ISOLATED, catalog.bus.OPERATOR_NEEDED, catalog.bus.CLIENT_LOST,
)  # fmt: skip
def bars(fleet: Fleet) -> Sequence[Bar]:
    """Every reason that the scheduler finds by itself. Others' holds are not among them."""
    found = (*_faults(fleet), *_repairs(fleet), *_stuck(fleet), *_unknowns(fleet), *_unready(fleet))
    # A fault has a condition for each attempt that it hit, but is one reason.
    return list({(bar.node, bar.condition): bar for bar in reversed(found)}.values())


def holds_of_others(fleet: Fleet) -> Iterator[Bar]:
    for held in fleet.all(scheduling.NODE_HELD):
        event, hold = held.event, held.payload
        if event.node and event.condition and not event.condition.startswith(_OURS):
            yield Bar(event.node, event.condition, hold.reason, hold.devices, event.id)


def _past_resetting(fleet: Fleet) -> set[tuple[str | None, int]]:
    """The chips whose faults get no reset, so that their neighbours have none to wait for."""
    isolated = (each for each in fleet.all(resets.DEVICE_ISOLATED) if each.payload.rule != "kept")
    separated = (
        each for each in fleet.all(npu.NPU_FAULT) if each.payload.level is npu.Level.SEPARATE_NPU
    )
    return {(each.event.node, each.payload.device) for each in isolated} | {
        (each.event.node, each.payload.device) for each in separated
    }


def _faults(fleet: Fleet) -> Iterator[Bar]:
    past_resetting = _past_resetting(fleet)
    for opened in fleet.all(npu.NPU_FAULT):
        fault, node = opened.payload, opened.event.node
        if node is None or fault.level < npu.Level.RESTART_BUSINESS:
            continue
        devices: tuple[int, ...] = (fault.device,)
        awaits_reset = fault.level in _GROUP_LEVELS and (node, fault.device) not in past_resetting
        if awaits_reset and (inventory := fleet.nodes[node].inventory):
            groups = (chip.reset_group for chip in inventory.chips if chip.device == fault.device)
            devices = next(groups, devices)
        reason = f"{fault.code} ({fault.level}) on chip {fault.device}"
        yield Bar(node, f"hold/fault/{fault.device}/{fault.code}", reason, devices, opened.event.id)


def _repairs(fleet: Fleet) -> Iterator[Bar]:
    for request in fleet.all(resets.RESET_REQUESTED):
        if node := request.event.node:
            devices = request.payload.devices
            reason = f"reset of chips {ranges(devices)}"
            yield Bar(node, f"hold/reset/{ranges(devices)}", reason, devices, request.event.id)
    for isolated in fleet.all(resets.DEVICE_ISOLATED):
        if node := isolated.event.node:
            device = isolated.payload.device
            reason = f"chip {device} is isolated"
            yield Bar(node, f"hold/isolated/{device}", reason, (device,), isolated.event.id)


def _stuck(fleet: Fleet) -> Iterator[Bar]:
    for page in fleet.all(catalog.bus.OPERATOR_NEEDED):
        condition = page.event.condition or ""
        if condition.startswith(catalog.bus.UNKILLABLE_PREFIX) and (node := page.event.node):
            case = condition.removeprefix(catalog.bus.UNKILLABLE_PREFIX)
            reason, devices = "a process survives SIGKILL", page.payload.devices or None
            yield Bar(node, f"hold/stuck/{case}", reason, devices, page.event.id)


def _unknowns(fleet: Fleet) -> Iterator[Bar]:
    for probe in fleet.all(npu.NPU_PROBE_FAILED):
        node, device = probe.event.node, probe.payload.device
        if node and device is None:
            yield Bar(node, "hold/probe/driver", "the driver cannot be read", None, probe.event.id)
        elif node and device is not None:
            reason = f"chip {device} cannot be read"
            yield Bar(node, f"hold/probe/{device}", reason, (device,), probe.event.id)
    for lost in fleet.all(catalog.bus.CLIENT_LOST):
        if node := lost.event.node:
            yield Bar(node, "hold/unready", "its agent is silent", None, lost.event.id)


@derived_from(npu.NPU_INVENTORY)
def _unready(fleet: Fleet) -> Sequence[Bar]:
    return [
        Bar(node, "hold/unready", "its chips are not verified", None, inventory.event.id)
        for inventory in fleet.all(npu.NPU_INVENTORY)
        if inventory.payload.state != "ready" and (node := inventory.event.node)
    ]


def plan_holds(round: Round) -> set[str]:
    """Returns the nodes whose hold is not yet in force."""
    wanted = [bar for bar in bars(round.fleet) if bar.node in round.cluster.hosts]
    acting = [bar for bar in wanted if round.acts_on(bar.node)]
    _record(round, acting)
    planned = (bar for bar in wanted if not round.acts_on(bar.node))
    round.keep_open(
        (each.event for each in round.fleet.all(scheduling.HOLD_PLANNED)),
        (_draft(bar, planned=True) for bar in planned),
        scheduling.SCHEDULING_CLOSED,
    )
    _enforce(round, {bar.node for bar in acting})
    return {
        bar.node
        for bar in acting
        if not round.cluster.hosts[bar.node].bars((bar.devices and frozenset(bar.devices)) or None)
    }


@functools.lru_cache(maxsize=4096)  # each round drafts every hold, and few are new
def _draft(bar: Bar, *, planned: bool) -> Draft:
    kind = scheduling.HOLD_PLANNED if planned else scheduling.NODE_HELD
    hold = scheduling.Hold(reason=bar.reason, devices=bar.devices)
    condition = f"plan/{bar.condition}" if planned else bar.condition
    return kind.draft(hold, node=bar.node, condition=condition, cause=bar.cause)


def _record(round: Round, acting: list[Bar]) -> None:
    drafts = [_draft(bar, planned=False) for bar in acting]
    # Also where it only observes: this is a report, and it keeps resets off the node.
    drafts += (
        scheduling.NODE_HELD.draft(
            scheduling.Hold(reason=host.foreign[:1000]),
            node=node,
            condition=scheduling.FOREIGN_HOLD,
        )
        for node, host in round.cluster.hosts.items()
        if host.foreign is not None and node in round.fleet.nodes
    )
    current = (held.event for held in round.fleet.all(scheduling.NODE_HELD))
    round.keep_open(
        (event for event in current if _is_ours_to_end(round, event)),
        drafts,
        scheduling.NODE_RELEASED,
    )


def _is_ours_to_end(round: Round, held: Event) -> bool:
    if held.node is None or not (held.condition or "").startswith(_OURS):
        return held.condition == scheduling.FOREIGN_HOLD
    # A hold from a run with --act stays on record for as long as it stays in force.
    host = round.cluster.hosts.get(held.node)
    return round.acts_on(held.node) or host is None or host.held is None


def _enforce(round: Round, about_to_be_held: set[str]) -> None:
    """Makes the cluster manager agree with the holds that are on the bus."""
    holds = on_record(round.fleet)
    for node, host in round.cluster.hosts.items():
        if (host.held is None and node not in holds) or not round.acts_on(node):
            continue
        if hold := holds.get(node):
            if not host.exclusive and (host.held != hold.reason or not host.bars(hold.devices)):
                round.decision.actions.append(hold)
        elif node not in about_to_be_held:
            # No conditions may also mean a wiped store, so only the agent's word releases a node.
            state = round.fleet.nodes.get(node)
            if state is not None and state.ready:
                round.decision.actions.append(ReleaseNode(node))


@derived_from(scheduling.NODE_HELD)
def on_record(fleet: Fleet) -> Mapping[str, HoldNode]:
    """Each node's holds on the bus, an operator's too, as one."""
    holds: dict[str, list[scheduling.Hold]] = {}
    for held in fleet.all(scheduling.NODE_HELD):
        if held.event.node and held.event.condition != scheduling.FOREIGN_HOLD:
            holds.setdefault(held.event.node, []).append(held.payload)
    return {node: _merged(node, each) for node, each in holds.items()}


def _merged(node: str, holds: list[scheduling.Hold]) -> HoldNode:
    text = "; ".join(sorted(hold.reason for hold in holds))
    line = _UNPRINTABLE.sub("?", text)[:_REASON_CHARS].strip()
    whole = any(hold.devices is None for hold in holds)
    devices = frozenset(device for hold in holds for device in hold.devices or ())
    return HoldNode(node, line or "held", None if whole else devices)


def plan_drains(round: Round) -> None:
    current = {
        each.payload.request: each.event for each in round.fleet.all(scheduling.GROUP_DRAINED)
    }
    wanted = []
    for request in round.fleet.all(resets.RESET_REQUESTED):
        node, devices = request.event.node, request.payload.devices
        if node and _is_drained(round, node, devices):
            wanted.append(
                scheduling.GROUP_DRAINED.draft(
                    scheduling.Drained(devices=devices, request=request.event.id),
                    node=node,
                    condition=f"drained/{ranges(devices)}",
                    cause=request.event.id,
                )
            )
    round.keep_open(current.values(), wanted, scheduling.NODE_RELEASED)


def _is_drained(round: Round, node: str, devices: tuple[int, ...]) -> bool:
    host = round.cluster.hosts.get(node)
    return (
        host is not None
        and round.acts_on(node)
        and round.fleet.get(scheduling.NODE_HELD, node, f"hold/reset/{ranges(devices)}") is not None
        and host.bars(frozenset(devices))
        and not any(job.may_use(node, devices) for job in round.cluster.jobs)
    )

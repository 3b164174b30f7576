"""A node as an operator sees it. No I/O."""

from collections import Counter
from dataclasses import dataclass

from ftbus import Event, catalog
from ftbus_agents.fleet.state import NodeState

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling

CHIP_STATES = ("free", "used", "faulty", "held")


@dataclass(frozen=True, slots=True)
class Restraint:
    """Something that keeps new work off a node, or off some of its chips."""

    kind: str
    reason: str
    devices: tuple[int, ...] | None = None  # None: the whole node
    by: str | None = None


@dataclass(frozen=True, slots=True)
class NodeSummary:
    node: str
    state: str
    chips: dict[str, int]  # each chip counts once, under one of CHIP_STATES
    jobs: list[str]
    labels: dict[str, str]
    holds: list[Restraint]


def summarize(node: NodeState) -> NodeSummary:
    holds = restraints(node)
    seats = [
        (seat.device, each.event.job)
        for each in node.all(scheduling.CHIPS_ALLOCATED)
        for seat in each.payload.seats
    ]
    bound = node.all(catalog.ranks.RANK_BOUND)
    seats += [(device, each.event.job) for each in bound for device in each.payload.devices]
    used = {device for device, _ in seats}
    chips = node.inventory.chips if node.inventory else ()
    counts = Counter(_chip_state(chip.device, used, holds) for chip in chips)
    jobs = {job for _, job in seats} | {each.event.job for each in bound}
    return NodeSummary(
        node.name,
        _node_state(node, holds),
        {state: counts[state] for state in CHIP_STATES},
        sorted(filter(None, jobs)),
        dict(node.labels),
        holds,
    )


def _chip_state(device: int, used: set[int], holds: list[Restraint]) -> str:
    kinds = {each.kind for each in holds if each.devices is None or device in each.devices}
    if kinds & {"fault", "isolation"}:
        return "faulty"
    return "used" if device in used else "held" if kinds else "free"


def _node_state(node: NodeState, holds: list[Restraint]) -> str:
    if node.in_maintenance:
        return "maintenance"
    if node.lost:
        return "lost"
    if node.inventory is None:
        return "unknown"
    if not node.ready:
        return "verifying"
    if node.all(resets.RESET_REQUESTED):
        return "resetting"
    if any(each.devices is None for each in holds):
        return "held"
    return "degraded" if holds else "ready"


def restraints(node: NodeState) -> list[Restraint]:
    found = [_hold(each.event, each.payload) for each in node.all(scheduling.NODE_HELD)]
    if node.lost:
        found.append(Restraint("agent", "it is silent"))
    elif node.inventory and node.inventory.state == "verifying":
        found.append(Restraint("agent", "it has not read every chip yet"))
    elif node.inventory and node.inventory.state == "maintenance" and not found:
        found.append(Restraint("agent", "it has not left maintenance yet"))
    for isolated in node.all(resets.DEVICE_ISOLATED):
        found.append(Restraint("isolation", isolated.payload.reason, (isolated.payload.device,)))
    faulty: dict[str, set[int]] = {}
    for fault in (each.payload for each in node.all(npu.NPU_FAULT)):
        if fault.level > npu.Level.SUB_HEALTH:
            faulty.setdefault(f"{fault.code} is {fault.level}", set()).add(fault.device)
    found += [Restraint("fault", why, tuple(sorted(devices))) for why, devices in faulty.items()]
    for probe in (each.payload for each in node.all(npu.NPU_PROBE_FAILED)):
        devices = None if probe.device is None else (probe.device,)
        found.append(Restraint("probe", probe.reason, devices))
    for request in node.all(resets.RESET_REQUESTED):
        found.append(Restraint("reset", "it is under way", request.payload.devices))
    return found


def _hold(event: Event, hold: catalog.scheduling.Hold) -> Restraint:
    if event.condition == scheduling.OPERATOR_HOLD:
        kind = "maintenance" if hold.maintenance else "operator"
        return Restraint(kind, hold.reason, hold.devices, event.user)
    kind = "foreign" if event.condition == scheduling.FOREIGN_HOLD else "scheduler"
    return Restraint(kind, hold.reason, hold.devices)

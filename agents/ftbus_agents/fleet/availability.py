"""The one answer to "may this chip take work, and why not".

The scheduler holds the chips that this module names, the built-in scheduler places around them,
and `node list`, `status` and `top` show them. A chip takes no new work while any of these lasts:

- a problem whose impact is `hold` or worse, over that problem's scope;
- a requested reset of its group;
- a requested repair of its node, a reboot that may yet happen, or a burn-in not yet passed;
- a node that has had too many incidents;
- a process on it that survives SIGKILL;
- a node whose agent is silent, has not verified its chips, or cannot record the ranks it starts;
- a hold that is recorded on the bus (NODE_HELD), whoever made it.

A hold that has a `Drain` also asks for its chips to be emptied. The scheduler evacuates their jobs,
and then says so with GROUP_DRAINED, which `drained` finds.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ftbus import Event, catalog
from ftbus.health import PROBLEM_KINDS, Impact, Problem, Remedy, Scope
from ftbus.hostlist import ranges
from ftbus_agents.fleet import names
from ftbus_agents.fleet.indexes import NodeIndex
from ftbus_agents.fleet.repairs import PARTICIPLES, boot_id_of, history_of, why_burn_in
from ftbus_agents.fleet.repeats import flag_of, record_of
from ftbus_agents.fleet.state import NodeState, OpenCondition

bus, npu, resets, scheduling = catalog.bus, catalog.npu, catalog.resets, catalog.scheduling
repairs = catalog.repairs

HoldKind = Literal[
    "fault", "probe", "isolation", "reset", "repair", "repeats", "unkillable", "agent",
    "operator", "maintenance", "drain", "foreign", "scheduler",
]  # fmt: skip


class Drain(NamedTuple):
    """Asks that no job be left on the chips of a hold, or with no chips named, on its node."""

    reason: str  # what the jobs are told, such as "chips of n1 are to be reset"
    evacuate: bool = True  # False: the jobs are left to end by themselves
    despite_pause: bool = False  # a person has asked for it, so it is not automation


class HoldReason(NamedTuple):
    """One reason to start no new work on some chips of a node."""

    kind: HoldKind
    condition: str  # the name under which it is recorded on the bus, as a NODE_HELD
    reason: str
    devices: tuple[int, ...] | None  # None: the whole node
    cause: Event
    problem: Problem | None = None
    drain: Drain | None = None


class Availability(NamedTuple):
    """What keeps work off a node's chips."""

    found: tuple[HoldReason, ...]  # what follows from the node's state; the scheduler records these
    recorded: tuple[HoldReason, ...]  # the node's NODE_HELD conditions
    avoided: frozenset[int]  # chips that may take work, but only if no better ones are free

    def as_enforced(self) -> "Availability":
        """Narrow each problem's hold to its own chip, as people are to be shown it.

        Only a scheduler that acts keeps jobs off the healthy chips of a faulty reset group. Such a
        scheduler has recorded its hold, so `recorded` still covers them.
        """
        found = (
            hold._replace(devices=(hold.problem.device,))
            if hold.devices and hold.problem and hold.problem.device is not None
            else hold
            for hold in self.found
        )
        return self._replace(found=tuple(found))

    @property
    def holds(self) -> tuple[HoldReason, ...]:
        return self.recorded + self.found

    def takes_work(self, device: int) -> bool:
        return not any(hold.devices is None or device in hold.devices for hold in self.holds)


_FREE = Availability((), (), frozenset())
_UNREADY = names.UNREADY_HOLD.name()


def availability_of(node: NodeState) -> Availability:
    if node.is_untroubled:
        return _FREE
    found: dict[str, HoldReason] = {}
    for hold in [
        *_agent_holds(node), *_problem_holds(node), *_busy_holds(node), *_repair_holds(node),
        *_repeats_hold(node),
    ]:  # fmt: skip
        # A fault is reported for each attempt that it hits, and is one reason all the same.
        known = found.setdefault(hold.condition, hold)
        if known.problem and hold.problem and _says_more(hold.problem, known.problem):
            found[hold.condition] = hold
    return Availability(tuple(found.values()), tuple(_recorded_holds(node)), _avoided(node))


def _says_more(one: Problem, other: Problem) -> bool:
    """Whether one report of a fault is whole where the other is not, or is the graver."""
    if one.node_fault:
        return one.impact > other.impact
    return other.is_incomplete and one.fault is not None


def _unless_free(node: NodeState) -> Availability | None:
    availability = availability_of(node)
    return availability if availability.holds or availability.avoided else None


# The conditions that a node's availability is read from.
RESTRICTING_KINDS: tuple[catalog.Kind[Any], ...] = (
    *PROBLEM_KINDS, npu.NPU_INVENTORY, resets.RESET_REQUESTED, scheduling.NODE_HELD,
    bus.OPERATOR_NEEDED, bus.CLIENT_LOST, repairs.REPAIR_REQUESTED, repairs.REPAIR_RECORDED,
    resets.RESET_RECORDED, catalog.operators.FAULTS_SILENCED,
)  # fmt: skip
# `RESTRICTED_NODES.of(fleet)` gives the availability of every node that has anything against it.
RESTRICTED_NODES = NodeIndex(_unless_free, RESTRICTING_KINDS)


def drained(node: NodeState, request: Event) -> OpenCondition[catalog.scheduling.Drained] | None:
    """Return the scheduler's word that the chips are empty, for the `cause` of a hold."""
    answers = node.all(scheduling.GROUP_DRAINED)
    return next((each for each in answers if each.payload.request == request.id), None)


def beyond_reset(node: NodeState) -> set[int | None]:
    """The chips that stay out of service whatever a reset does.

    Their faults get no reset, which would only cost the jobs on the other chips of the group.
    """
    return {
        problem.device
        for problem in node.problems
        if problem.remedy is Remedy.REPAIR
        and not problem.is_incomplete
        and (problem.kind == "isolation" or problem.level is npu.Level.SEPARATE_NPU)
    }


def _agent_holds(node: NodeState) -> Iterator[HoldReason]:
    for lost in node.all(bus.CLIENT_LOST):
        yield HoldReason("agent", _UNREADY, "its agent is silent", None, lost.event)
    for inventory in node.all(npu.NPU_INVENTORY):
        if inventory.outline and inventory.outline.state != "ready":
            yield HoldReason("agent", _UNREADY, "its chips are not verified", None, inventory.event)
    for page in node.all(bus.OPERATOR_NEEDED):
        if names.UNWRITABLE_PAGE.has(page.event):
            reason = "its agent cannot write to its data folder"
            yield HoldReason("agent", names.UNWRITABLE_HOLD.name(), reason, None, page.event)


def _problem_holds(node: NodeState) -> Iterator[HoldReason]:
    not_to_reset = beyond_reset(node)
    for problem in node.problems:
        if problem.impact < Impact.HOLD:
            continue
        if problem.device is None or problem.scope is Scope.NODE:
            devices = None
        elif problem.scope is Scope.GROUP and problem.device not in not_to_reset:
            devices = node.reset_group(problem.device)
        else:
            devices = (problem.device,)
        name, reason, drain = _hold_name(problem), problem.summary, None
        if problem.impact is Impact.DRAIN:
            drain = Drain(problem.located_code)
        yield HoldReason(problem.kind, name, reason, devices, problem.event, problem, drain)


def _hold_name(problem: Problem) -> str:
    device = problem.device
    if problem.kind == "probe":
        return names.PROBE_HOLDS.name("driver" if device is None else device)
    if problem.kind == "isolation":
        return names.ISOLATION_HOLDS.name(device)
    where = "node" if device is None else device
    return names.FAULT_HOLDS.name(where, *filter(None, [problem.component]), problem.code)


def _busy_holds(node: NodeState) -> Iterator[HoldReason]:
    """The chips that a reset is about to take, or that an ended process does not give back."""
    for request in node.all(resets.RESET_REQUESTED):
        devices = request.payload.devices
        chips = ranges(devices)
        name, reason = names.RESET_HOLDS.name(chips), f"reset of chips {chips}"
        drain = Drain(f"chips of {node.name} are to be reset", request.payload.evacuate)
        yield HoldReason("reset", name, reason, devices, request.event, drain=drain)
    for page in node.all(bus.OPERATOR_NEEDED):
        if names.UNKILLABLE_PAGES.has(page.event):
            name = names.UNKILLABLE_HOLDS.name(names.UNKILLABLE_PAGES.suffix(page.event))
            reason = "a process survives SIGKILL"
            yield HoldReason("unkillable", name, reason, page.payload.devices or None, page.event)


def _repair_holds(node: NodeState) -> Iterator[HoldReason]:
    """A repair takes the whole node, from its request until nothing more has to follow."""

    def hold(name: str, reason: str, cause: Event, drain: Drain | None = None) -> HoldReason:
        return HoldReason("repair", names.REPAIR_HOLDS.name(name), reason, None, cause, drain=drain)

    for request in node.all(repairs.REPAIR_REQUESTED):
        remedy = request.payload.remedy
        drain = Drain(f"{node.name} is to be {PARTICIPLES[remedy]}", request.payload.evacuate)
        yield hold(remedy, f"{remedy}: {request.payload.purpose}", request.event, drain)
    if why := why_burn_in(node):
        yield hold("untested", f"a burn-in is due: {why[0]}", why[1])
    if record := history_of(node):
        unfinished, failed = record.payload.unfinished, record.payload.burn_in_failed
        if unfinished and boot_id_of(node) in (None, unfinished.boot_id):
            yield hold(
                "unfinished", f"no new boot has followed its {unfinished.remedy}", record.event
            )
        if failed:
            yield hold("failed", f"its burn-in failed: {failed.reason}", record.event)


def _repeats_hold(node: NodeState) -> Iterator[HoldReason]:
    if (flag := flag_of(node)) and flag.status == "held" and (record := record_of(node)):
        name = names.REPEATS_HOLD.name()
        yield HoldReason("repeats", name, "the node keeps failing", None, record.event)


def _recorded_holds(node: NodeState) -> Iterator[HoldReason]:
    for each in node.all(scheduling.NODE_HELD):
        name, hold = each.event.condition or "", each.payload
        kind: HoldKind = "foreign" if name == scheduling.FOREIGN_HOLD else "scheduler"
        if names.OPERATOR_HOLDS.has(each.event):
            kind = "maintenance" if hold.maintenance else "drain" if hold.drain else "operator"
        drain = Drain(f"{node.name} is being drained: {hold.reason}", despite_pause=True)
        yield HoldReason(
            kind, name, hold.reason, hold.devices, each.event, drain=drain if hold.drain else None
        )


def _avoided(node: NodeState) -> frozenset[int]:
    if (flag := flag_of(node)) and flag.status == "avoided" and node.outline:
        return frozenset(node.devices)
    devices: set[int] = set()
    for problem in node.problems:
        if problem.kind != "fault" or problem.impact is Impact.NOTE:
            continue
        if problem.device is None:
            devices.update(node.devices)
            continue
        devices.add(problem.device)
        # If the fault lasts, its group is reset, and a job that began there is soon evacuated.
        if problem.remedy is Remedy.RESET and problem.scope is Scope.CHIP:
            devices.update(node.reset_group(problem.device))
    return frozenset(devices)

"""What one `ftbus node release` ends on a node, in each of its forms. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ftbus import Draft, InvalidInput
from ftbus.codes import is_card_drop
from ftbus.events.catalog import resets, scheduling
from ftbus.health import Problem
from ftbus_agents.console.operator import actions
from ftbus_agents.console.operator.nodes import ListedHold, listed_condition
from ftbus_agents.console.phrases import counted
from ftbus_agents.fleet.holds import OpenHold, hold_id, operator_holds
from ftbus_agents.fleet.repairs import BOOTS, history_of
from ftbus_agents.fleet.repeats import describe_flag, tally
from ftbus_agents.fleet.selector import first_few
from ftbus_agents.fleet.state import NodeState


@dataclass(frozen=True, slots=True)
class ReleaseFlags:
    """The flags of a release. At most one of them narrows it."""

    reason: str
    maintenance: bool = False
    drain: bool = False
    hold: str | None = None
    chips: tuple[int, ...] | None = None
    fault: str | None = None
    repair: bool = False
    repeats: bool = False
    components: tuple[str, ...] | None = None  # narrows `fault` further

    def __post_init__(self) -> None:
        if self._narrowings > 1:
            raise InvalidInput(
                "give only one of --maintenance, --drain, --hold, --chip, --fault, --repair"
                " and --repeats"
            )
        if self.components and self.fault is None:
            raise InvalidInput("--component needs --fault")

    @property
    def _narrowings(self) -> int:
        # An empty value narrows it too, or an unset shell variable would release everything.
        given = (each is not None for each in (self.hold, self.chips, self.fault))
        return self.maintenance + self.drain + self.repair + self.repeats + sum(given)

    @property
    def is_narrow(self) -> bool:
        return self._narrowings > 0

    def check(self, nodes: Sequence[NodeState]) -> None:
        """Refuse a hold, a chip or a fault that is on none of the nodes, as a likely mistake."""
        where = first_few([each.name for each in nodes])
        if self.chips is not None:
            check_chips(nodes, self.chips)
        elif self.hold is not None and not any(self._holds(each) for each in nodes):
            raise InvalidInput(f"{where}: {self._why_no_hold(nodes)}")
        elif self.fault is not None:
            self._check_fault(nodes, where)

    def _check_fault(self, nodes: Sequence[NodeState], where: str) -> None:
        """Also refuse a code that several parts have, since only one of them may be mended."""
        faults = [each for node in nodes for each in node.problems if each.node_fault]
        having = sorted({each.component for each in faults if each.code == self.fault})
        if not having:
            codes = first_few(sorted({each.code for each in faults}))
            others = f"those that are: {codes}" if faults else "for a chip, give --chip"
            raise InvalidInput(f"{where}: no fault {self.fault!r} of the node is open; {others}")
        if unknown := [each for each in self.components or () if each not in having]:
            raise InvalidInput(
                f"{where}: {self.fault} is not open on {unknown[0]!r}, but on {first_few(having)}"
            )
        for node in () if self.components else nodes:
            if len(parts := sorted({each.component for each in self._faults(node)})) > 1:
                raise InvalidInput(
                    f"{node.name}: {self.fault} is open on {first_few(parts)};"
                    " name each that is mended with --component"
                )

    def _why_no_hold(self, nodes: Sequence[NodeState]) -> str:
        held = [each.event for node in nodes for each in node.all(scheduling.NODE_HELD)]
        if any(each.condition in (self.hold, f"hold/{self.hold}") for each in held):
            return f"the scheduler keeps the hold {self.hold} for as long as its cause lasts"
        ids = list(dict.fromkeys(filter(None, map(hold_id, held))))
        return f"no hold has the id {self.hold!r}" + f"; the ids are {first_few(ids)}" * bool(ids)

    def drafts(self, node: NodeState, user: str) -> list[Draft]:
        if self.chips is not None:
            return actions.releasing_chips(node, self.chips, self.reason)
        if self.fault is not None:
            return actions.pardoning(self._faults(node), self.reason)
        if self.repair:
            return actions.pardoning_repair(node, self.reason)
        if self.repeats:
            return actions.releasing_repeats(node, self.reason)
        if not self.is_narrow:
            return actions.releasing(node, self.reason)
        ours = (e for e in self._holds(node) if self.hold is not None or e.event.user == user)
        return actions.ending_holds(ours, self.reason)

    def is_only_for_others(self, node: NodeState, user: str) -> bool:
        """Whether the node has the maintenance or the drain that is to end, but not this user's."""
        return bool(self._holds(node)) and not self.drafts(node, user)

    def _holds(self, node: NodeState) -> list[OpenHold]:
        if self.hold is not None:
            endable = (each for each in node.all(scheduling.NODE_HELD) if hold_id(each.event))
            return [e for e in endable if self.hold in (hold_id(e.event), e.event.condition)]
        return [
            each
            for each in operator_holds(node)
            if (self.maintenance and each.payload.maintenance)
            or (self.drain and each.payload.drain)
        ]

    def _faults(self, node: NodeState) -> list[Problem]:
        faults = (each for each in node.problems if each.node_fault and each.code == self.fault)
        return [each for each in faults if not self.components or each.component in self.components]

    def closed_by_command(self, node: NodeState, user: str) -> list[ListedHold]:
        """List what the drafts end."""
        ended: list[ListedHold] = []
        for draft in self.drafts(node, user):
            if not (draft.key and (opened := node.conditions.get(draft.key))):
                continue
            if isinstance(opened.payload, resets.ResetHistory):
                ended += self._history(opened.payload)
            elif listed := draft.closes and listed_condition(node, opened):
                ended.append(listed)
        return ended + (list(_repair_record(node)) if self.repair or not self.is_narrow else [])

    def _history(self, history: resets.ResetHistory) -> Iterator[ListedHold]:
        if history.node and history.node.status:
            yield ListedHold("repeats", describe_flag(history.node))
        elif history.node and history.node.incidents and self.repeats:
            yield ListedHold("repeats", f"{tally(history.node)} counted against the node")
        charged = [each.fault.device for each in history.charges if not each.spared]
        for device in dict.fromkeys(charged):
            if self._reaches(device):
                spent = f"{counted(charged.count(device), 'reset')} counted against it"
                yield ListedHold("budget", spent, (device,))
        stall = history.stall
        if stall and (
            self.chips is None or any(self._reaches(each.device) for each in stall.faults)
        ):
            yield ListedHold("stall", f"a reset was given up: {stall.reason}", history.devices)

    def _reaches(self, device: int) -> bool:
        return self.chips is None or device in self.chips

    def closed_by_agent(self, node: NodeState) -> list[ListedHold]:
        """List the open faults that the agent may close once it hears of the release."""
        listed = (ListedHold("fault", f"{e.code} on {e.chip}") for e in self._pardoned(node))
        return list(dict.fromkeys(listed))

    def closed_by_controller(self, node: NodeState) -> list[ListedHold]:
        """List the burn-in that a controller which does not act on the node then gives up."""
        record = history_of(node) if self.repair or not self.is_narrow else None
        if record and (failed := record.payload.burn_in_failed):
            return [ListedHold("repair", f"its burn-in failed: {failed.reason}")]
        if record and (due := record.payload.burn_in_due):
            return [ListedHold("repair", f"a burn-in was due: {due}")]
        return []

    def awaits_agent(self, node: NodeState) -> bool:
        """Whether a fault is still open that the release is sure to end, or was asked to."""
        faults = () if node.lost else self._pardoned(node)
        return any(self.fault is not None or _waits_for_person(each, node) for each in faults)

    def _pardoned(self, node: NodeState) -> list[Problem]:
        if self.fault is not None:
            return self._faults(node)
        if self.chips is not None:
            return [each for each in node.problems if each.fault and each.device in self.chips]
        return [] if self.is_narrow else [each for each in node.problems if each.kind == "fault"]


def _repair_record(node: NodeState) -> Iterator[ListedHold]:
    """Yield what the repair controller drops from the node's record once it sees a pardon."""
    if not (record := history_of(node)):
        return
    history = record.payload
    if failed := history.unfinished:
        yield ListedHold("repair", f"its {failed.remedy} failed: {failed.reason}")
    if stall := history.stall:
        yield ListedHold("stall", f"a {stall.remedy} was given up: {stall.reason}")
    if boots := [each for each in history.attempts if each.remedy in BOOTS and not each.asked]:
        yield ListedHold("budget", f"{counted(len(boots), 'boot')} counted against the node")


def _waits_for_person(problem: Problem, node: NodeState) -> bool:
    """Whether nothing but a release closes the fault, as with a card that has been taken out."""
    if problem.node_fault:
        return problem.node_fault.closes_by == "person"
    chips = node.inventory.chips if node.inventory else ()
    is_gone = any(each.device == problem.device and each.cannot_reset for each in chips)
    return is_gone and is_card_drop(problem.code)


def check_chips(nodes: Sequence[NodeState], devices: Sequence[int]) -> None:
    """Refuse a chip that one of the nodes neither has nor has any condition about."""
    known = {each.name: _known_chips(each) for each in nodes}
    for device in devices:
        if lacking := [name for name, chips in known.items() if device not in chips]:
            raise InvalidInput(f"there is no chip {device} on {first_few(lacking)}")


def _known_chips(node: NodeState) -> set[int | None]:
    chips = [each.device for each in node.inventory.chips] if node.inventory else []
    held = (device for each in operator_holds(node) for device in each.payload.devices or ())
    return {*chips, *held, *(each.device for each in node.problems)}

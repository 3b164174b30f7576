"""The chips that the driver lists, what is known of each, and the inventory that follows. Pure."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ftbus.events.catalog.npu import Chip, VirtualChip
from ftbus_agents.npu.driver.abi import Code
from ftbus_agents.npu.driver.families import reset_group, vnpu_resource
from ftbus_agents.npu.driver.interface import DriverError, Facts, Slot

_GONE = (Code.DEVICE_NOT_EXIST, Code.NOT_REDAY)


@dataclass
class Seat:
    slot: Slot
    device: int | None = None
    facts: Facts = field(default_factory=Facts)
    listed: bool = True  # by the present worker
    stale: bool = True  # to be identified and described again
    error: DriverError | None = None  # why that last failed
    dropped: bool = False
    codes: frozenset[int] = frozenset()  # as last read


class Roster:
    def __init__(self) -> None:
        self.seats: dict[Slot, Seat] = {}

    def seat_of(self, device: int) -> Seat | None:
        return next((seat for seat in self.seats.values() if seat.device == device), None)

    def device_at(self, logic_id: int) -> int | None:
        return next((s.device for s in self.seats.values() if s.slot.logic_id == logic_id), None)

    def relist(self, slots: list[Slot], keep: Collection[int]) -> None:
        """Take a new worker's list. Chips to `keep` are being reset, and may be missing from it."""
        self.seats = {slot: Seat(slot) for slot in slots} | self.seats
        for seat in self.seats.values():
            seat.listed = seat.stale = seat.slot in slots
        self.remove_unlisted(keep)

    def remove_unlisted(self, keep: Collection[int]) -> None:
        self.seats = {s.slot: s for s in self.seats.values() if s.listed or s.device in keep}

    def identify(self, seat: Seat, device: int) -> None:
        if seat.device == device:
            return
        seat.facts = Facts()
        if former := self.seat_of(device):  # its ids have changed
            seat.facts, former.device, former.facts = former.facts, None, Facts()
            if not former.listed:
                del self.seats[former.slot]
        seat.device = device

    def nameless(self) -> list[Seat]:
        """Listed chips that cannot be put in the inventory."""
        described = self._described()
        return [seat for seat in self.seats.values() if seat.slot not in described]

    def unidentified(self) -> frozenset[tuple[int, int]]:
        """Where the nameless chips are, but for those that the driver says have gone."""
        seats = (s for s in self.nameless() if not (s.error and s.error.code in _GONE))
        return frozenset((seat.slot.card, seat.slot.index_in_card) for seat in seats)

    def chips(self) -> tuple[Chip, ...]:
        described = self._described()
        devices = {s.slot: s.device for s in self.seats.values() if s.device is not None}
        chips = (
            _chip(slot, devices[slot], facts, [devices[s] for s in reset_group(slot, described)])
            for slot, facts in described.items()
        )
        return tuple(sorted(chips, key=lambda chip: chip.device))

    def _described(self) -> dict[Slot, Facts]:
        """A chip too sick to describe itself still resets with its group, so it takes the kind
        of a neighbour."""
        seats = [seat for seat in self.seats.values() if seat.device is not None]
        sample = next((seat.facts for seat in seats if "family" in seat.facts), None)
        if sample is None:
            return {}
        kind = Facts(family=sample["family"], board_id=sample.get("board_id"))
        return {seat.slot: kind | seat.facts for seat in seats}


def _chip(slot: Slot, device: int, facts: Facts, group: list[int]) -> Chip:
    vnpus = []
    for vnpu, template in sorted(facts.get("vnpus", {}).items()):
        resource = vnpu_resource(facts["family"], template)
        vnpus.append(VirtualChip(id=vnpu, resource=resource, name=f"{resource}-{vnpu}-{device}"))
    return Chip(
        device=device,
        logic_id=slot.logic_id,
        card=slot.card,
        index_in_card=slot.index_in_card,
        family=facts["family"],
        model=facts.get("model", ""),
        product=facts.get("product"),
        die_id=facts.get("die_id"),
        ip=facts.get("ip"),
        super_pod=facts.get("super_pod"),
        sdid=facts.get("sdid"),
        reset_group=tuple(sorted(group)),
        vnpus=tuple(vnpus),
    )

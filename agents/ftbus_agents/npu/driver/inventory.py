"""Keeps what is known of each chip that the driver lists, and builds the inventory from it.

It does no I/O. session.py makes the calls, and fills in the records.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from ftbus.events.catalog.npu import Chip, VirtualChip
from ftbus_agents.npu.driver.abi import ReturnCode
from ftbus_agents.npu.driver.families import reset_group, vnpu_resource
from ftbus_agents.npu.driver.interface import ChipAddress, ChipInfo, DriverError

_GONE = (ReturnCode.DEVICE_NOT_EXIST, ReturnCode.NOT_REDAY)


@dataclass
class ChipRecord:
    """Holds what has been read about the chip at one address."""

    address: ChipAddress
    device: int | None = None  # the physical id, once it has been read
    info: ChipInfo = field(default_factory=ChipInfo)
    listed: bool = True  # the current worker lists the chip
    stale: bool = True  # the physical id and `info` must be read again
    error: DriverError | None = None  # why they could not be read last time
    dropped: bool = False  # at the last poll, the chip was absent or not ready
    codes: frozenset[int] = frozenset()  # the active codes at the last poll


class ChipTable:
    """Holds a record for each chip, by address. The records outlive any one worker."""

    def __init__(self) -> None:
        self.records: dict[ChipAddress, ChipRecord] = {}

    def record_of(self, device: int) -> ChipRecord | None:
        return next((r for r in self.records.values() if r.device == device), None)

    def device_at(self, logic_id: int) -> int | None:
        """Return the physical id of the chip with this logic id, if it is known."""
        records = self.records.values()
        return next((r.device for r in records if r.address.logic_id == logic_id), None)

    def set_addresses(self, addresses: list[ChipAddress], keep: Collection[int]) -> None:
        """Take a new worker's list of chips, all of which must then be described again.

        The devices in `keep` are being reset, so they keep their records even if the list lacks
        them.
        """
        self.records = {address: ChipRecord(address) for address in addresses} | self.records
        for record in self.records.values():
            record.listed = record.stale = record.address in addresses
        self.remove_unlisted(keep)

    def remove_unlisted(self, keep: Collection[int]) -> None:
        self.records = {r.address: r for r in self.records.values() if r.listed or r.device in keep}

    def identify(self, record: ChipRecord, device: int) -> None:
        """Record the physical id that was read at an address, moving what is known of that chip."""
        if record.device == device:
            return
        record.info = ChipInfo()
        if former := self.record_of(device):  # the chip has moved to another address
            record.info, former.device, former.info = former.info, None, ChipInfo()
            if not former.listed:
                del self.records[former.address]
        record.device = device

    def undescribed(self) -> list[ChipRecord]:
        """Return the chips of which too little is known to put them in the inventory."""
        described = self._described()
        return [record for record in self.records.values() if record.address not in described]

    def unidentified_positions(self) -> frozenset[tuple[int, int]]:
        """Return the card and index of each undescribed chip, unless the driver says it is gone."""
        records = (r for r in self.undescribed() if not (r.error and r.error.code in _GONE))
        return frozenset((record.address.card, record.address.index_in_card) for record in records)

    def chips(self) -> tuple[Chip, ...]:
        """Return the inventory, in the order of physical ids."""
        described = self._described()
        devices = {r.address: r.device for r in self.records.values() if r.device is not None}
        chips = []
        for address, info in described.items():
            group = [devices[member] for member in reset_group(address, described)]
            chips.append(_inventory_entry(address, devices[address], info, group))
        return tuple(sorted(chips, key=lambda chip: chip.device))

    def _described(self) -> dict[ChipAddress, ChipInfo]:
        """Return what is known of each chip that has a physical id.

        A chip that is too broken to describe itself still resets with its group, so it is taken to
        have the family and board of another chip on the node.
        """
        records = [record for record in self.records.values() if record.device is not None]
        sample = next((record.info for record in records if "family" in record.info), None)
        if sample is None:
            return {}
        kind = ChipInfo(family=sample["family"], board_id=sample.get("board_id"))
        kind["cannot_reset"] = sample.get("cannot_reset")
        return {record.address: kind | record.info for record in records}


def _inventory_entry(address: ChipAddress, device: int, info: ChipInfo, group: list[int]) -> Chip:
    vnpus = []
    for vnpu, template in sorted(info.get("vnpus", {}).items()):
        resource = vnpu_resource(info["family"], template)
        vnpus.append(VirtualChip(id=vnpu, resource=resource, name=f"{resource}-{vnpu}-{device}"))
    return Chip(
        device=device,
        logic_id=address.logic_id,
        card=address.card,
        index_in_card=address.index_in_card,
        family=info["family"],
        model=info.get("model", ""),
        product=info.get("product"),
        die_id=info.get("die_id"),
        ip=info.get("ip"),
        super_pod=info.get("super_pod"),
        sdid=info.get("sdid"),
        reset_group=tuple(sorted(group)),
        vnpus=tuple(vnpus),
        cannot_reset=info.get("cannot_reset"),
        pci_address=info.get("pci_address"),
    )

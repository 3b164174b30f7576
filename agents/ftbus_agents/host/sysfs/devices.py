"""Reads PCI devices and memory controllers, and finds out which chip or disk a device is."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ftbus_agents.host.source import HostView, Symptom, SymptomKind
from ftbus_agents.host.sysfs.files import ErrorCounter, exists, names, number, read_counters, text

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# The names of the single errors vary between kernels, but not that of their sum.
_AER_TOTAL = re.compile(r"^TOTAL_ERR_\w+ (\d{1,20})$", re.MULTILINE)
_AER_CODES = {
    "aer_dev_correctable": "pcie/corrected",
    "aer_dev_nonfatal": "pcie/non-fatal",
    "aer_dev_fatal": "pcie/fatal",
}
# How the PCI class codes of the devices start whose link and presence matter.
_KINDS = {
    "0x01": "storage",
    "0x02": "network",
    "0x0c06": "network",
    "0x0302": "GPU",
    "0x12": "accelerator",
}


@dataclass(frozen=True)
class PciFunction:
    """One reading of a PCI function. Its link is the one above it."""

    address: str
    model: str = ""  # the vendor's and the device's id
    kind: str | None = None  # None for bridges and the like, of which only errors are read
    width: float | None = None
    speed: float | None = None  # in GT/s
    # What the slower end of the link can do.
    max_width: float | None = None
    max_speed: float | None = None
    counters: dict[ErrorCounter, int] = field(default_factory=dict)


def read_pci(sys: str) -> dict[str, PciFunction]:
    """Return the functions by address, but for SR-IOV's virtual ones, which come and go."""
    folders = dict(_pci_folders(sys))
    parents = {folder.rpartition("/")[0] for folder in folders.values()}
    return {
        address: _read_function(address, folder, folder in parents)
        for address, folder in folders.items()
        if not exists(f"{folder}/physfn")
    }


def _pci_folders(sys: str) -> Iterator[tuple[str, str]]:
    listing = f"{sys}/bus/pci/devices"
    if exists(listing):
        for address in names(listing):
            yield address, _follow(listing, address)
        return
    # A copy of /sys may lack the links.
    unvisited = [f"{sys}/devices/{name}" for name in names(f"{sys}/devices") if name[:3] == "pci"]
    while unvisited:
        parent = unvisited.pop()
        for address in filter(_ADDRESS.fullmatch, names(parent)):
            unvisited.append(f"{parent}/{address}")
            yield address, unvisited[-1]


def _follow(folder: str, name: str) -> str:
    """Resolve one link, at a tenth of the cost of `realpath`."""
    try:
        return os.path.normpath(os.path.join(folder, os.readlink(f"{folder}/{name}")))  # noqa: PTH115, PTH118
    except OSError:
        return f"{folder}/{name}"


def _read_function(address: str, folder: str, is_bridge: bool) -> PciFunction:
    counters = {}
    for file, code in _AER_CODES.items():
        if total := _AER_TOTAL.search(text(f"{folder}/{file}")):
            counters[ErrorCounter(code, f"pci/{address}", file)] = int(total[1])
    pci_class = text(f"{folder}/class")
    kinds = (kind for start, kind in _KINDS.items() if pci_class.startswith(start))
    kind = next(kinds, None if pci_class or is_bridge else "PCI")
    if kind is None:
        return PciFunction(address, counters=counters)
    model = f"{text(f'{folder}/vendor')[2:]}:{text(f'{folder}/device')[2:]}"
    function = PciFunction(address, model, kind, counters=counters)
    # All functions of a card share one link. A sleeping one is slow, and reading would wake it.
    if not address.endswith(".0") or text(f"{folder}/power/runtime_status") == "suspended":
        return function
    port = folder.rpartition("/")[0]
    width = number(f"{folder}/current_link_width")
    return replace(
        function,
        width=width if width and width <= 32 else None,  # a dead device reads as all ones
        speed=number(f"{folder}/current_link_speed"),
        max_width=_slower_end(folder, port, "max_link_width"),
        max_speed=_slower_end(folder, port, "max_link_speed"),
    )


def _slower_end(device: str, port: str, file: str) -> float | None:
    ends = [number(f"{device}/{file}") or 0, number(f"{port}/{file}") or 0]
    return min(ends) or None


def read_memory(sys: str) -> dict[ErrorCounter, int]:
    """Return EDAC's counters. A host without a driver for its memory controllers has none."""
    home = f"{sys}/devices/system/edac/mc"
    codes = {"ce_count": "memory/corrected", "ue_count": "memory/uncorrected"}
    return {
        counter._replace(file=f"{counter.file} of {controller}"): value
        for controller in names(home)
        if controller.startswith("mc")
        for counter, value in read_counters(f"{home}/{controller}", "memory", codes).items()
    }


def is_attached_disk(sys: str, name: str) -> bool:
    """Whether a disk's errors say nothing about the node.

    That holds for USB media, such as a BMC's virtual ones, and for the disks of a storage network,
    whose single paths fail in the ordinary course of a fail-over.
    """
    home = f"{sys}/class/nvme/{name}" if name.startswith("nvme") else f"{sys}/block/{name}"
    if re.search(r"/(usb\d|session\d|rport-|nvme-fabrics/)", os.path.realpath(home)):
        return True
    holders = names(f"{home}/holders")
    return any(text(f"{home}/holders/{each}/dm/uuid").startswith("mpath-") for each in holders)


class ChipSlots:
    """Holds the bridges above each chip, which sysfs no longer shows while a reset removes it."""

    def __init__(self, host: HostView) -> None:
        self._host = host
        self._bridges: dict[str, list[str]] = {}  # by the chip's address, the nearest last

    def place(self, symptom: Symptom, address: str) -> Symptom | None:
        """Name the chip that a symptom at this address concerns. Drop it if a reset explains it."""
        chips, resetting = self.chips_behind(address), self._host.resetting()
        # An old driver gives no addresses, and then any PCIe error may be the reset's.
        unplaced = (chip.device for chip in self._host.chips() if not chip.pci_address)
        is_error = symptom.kind is SymptomKind.OCCURRED
        if any(device in resetting for device in (*chips, *(unplaced if is_error else ()))):
            return None
        # Either end of a link may count its errors. What lies further up is the node's.
        ends = [device for device, is_link_end in chips.items() if is_link_end]
        return replace(symptom, device=ends[0]) if len(ends) == 1 else symptom

    def chips_behind(self, address: str) -> dict[int, bool]:
        """Return the chips at or below an address, and for each whether that is on its own link."""
        found = {}
        for chip in self._host.chips():
            if not (own := chip.pci_address):
                continue
            if not self._bridges.get(own):
                path = _follow(f"{self._host.root}/sys/bus/pci/devices", own)
                self._bridges[own] = list(filter(_ADDRESS.fullmatch, path.split("/")[:-1]))
            bridges = self._bridges[own]
            if address == own or address in bridges:
                found[chip.device] = address in (own, *bridges[-1:])
        return found

"""Reads the state of a host's physical network ports, its bonds, and its InfiniBand ports."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ftbus_agents.host.sysfs.files import ErrorCounter, exists, names, number, read_counters, text

_INFINIBAND_TYPE = "32"  # IP over InfiniBand, whose port is read under class/infiniband
_REPRESENTOR = re.compile(r"[vs]f\d")  # the switch's side of a virtual function, such as pf0vf3
_INFINIBAND_COUNTERS = {
    "counters/link_downed": "nic/flapping",
    "counters/symbol_error": "nic/errors",
    "counters/port_rcv_errors": "nic/errors",
}


@dataclass(frozen=True)
class NetworkPort:
    """One reading of a port."""

    component: str  # such as nic/eth0 or nic/mlx5_0:1
    state: Literal["up", "down", "off"]  # off: an administrator has switched it off
    speed: float | None = None  # in Gb/s
    device: str = ""  # the real path of its device; a bond has none
    bond: str = ""  # the component of the bond that it is a member of
    has_been_up: bool = False  # in this boot, by the kernel's own count
    awaits_manager: bool = False  # the InfiniBand link is up, but no subnet manager has set it up
    counters: dict[ErrorCounter, int] = field(default_factory=dict)


def read_ports(sys: str) -> dict[str, NetworkPort]:
    return {port.component: port for port in (*_ethernet(sys), *_infiniband(sys))}


def is_excused_port(sys: str, name: str) -> bool:
    """Whether a port's loss of link is known to be no fault: it is switched off, or not watched."""
    folder = f"{sys}/class/net/{name}"
    if not exists(folder):
        return exists(f"{sys}/class/net")
    return _state(folder) == "off" or not (_is_own_hardware(folder) and _is_wired_port(folder))


def _ethernet(sys: str) -> Iterator[NetworkPort]:
    net = f"{sys}/class/net"
    folders = {}
    bonds: dict[str, str] = {}  # of each member
    for name in names(net):
        folder = f"{net}/{name}"
        if exists(f"{folder}/device"):
            if _is_own_hardware(folder) and _is_wired_port(folder):
                folders[name] = folder
        elif members := _members(folder):
            state = _state(folder)
            yield NetworkPort(f"nic/{name}", state, has_been_up=_has_been_up(folder))
            bonds |= dict.fromkeys(members, f"nic/{name}")
            # A partial copy of /sys may have a member only under its bond.
            folders |= {m: f"{folder}/slave_{m}" for m in members if not exists(f"{net}/{m}")}
    for name, folder in folders.items():
        yield _ethernet_port(f"nic/{name}", folder, bonds.get(name, ""))


def _members(folder: str) -> list[str]:
    if members := text(f"{folder}/bonding/slaves").split():
        return members
    if exists(f"{folder}/ifindex"):  # listing each of a thousand pods' veths would be slow
        return []
    return [name.removeprefix("slave_") for name in names(folder) if name.startswith("slave_")]


def _is_own_hardware(folder: str) -> bool:
    """Virtual functions come and go with guests, and a BMC's USB port with the BMC's restarts."""
    if exists(f"{folder}/device/physfn") or exists(f"{folder}/device/sfnum"):
        return False
    return not re.search(r"/usb\d+/", os.path.realpath(f"{folder}/device"))


def _is_wired_port(folder: str) -> bool:
    return not (
        text(f"{folder}/type") == _INFINIBAND_TYPE
        or exists(f"{folder}/wireless")
        or _REPRESENTOR.search(text(f"{folder}/phys_port_name"))
    )


def _state(folder: str) -> Literal["up", "down", "off"]:
    # The carrier cannot be read while the port is switched off.
    if carrier := text(f"{folder}/carrier"):
        return "up" if carrier == "1" else "down"
    if exists(f"{folder}/carrier"):
        return "off"
    return "up" if text(f"{folder}/operstate") in ("up", "unknown") else "down"


def _has_been_up(folder: str) -> bool:
    return bool(number(f"{folder}/carrier_up_count"))


def _ethernet_port(component: str, folder: str, bond: str) -> NetworkPort:
    state = _state(folder)
    counters = read_counters(folder, component, {"statistics/rx_crc_errors": "nic/errors"})
    if (changes := number(f"{folder}/carrier_changes")) is not None:
        code = "nic/member-flapping" if bond else "nic/flapping"
        counters[ErrorCounter(code, component, "flaps")] = int(changes) // 2  # down, and up
    megabits = number(f"{folder}/speed") if state == "up" else None
    # Old drivers give an unknown speed as -1 in 16 or 32 bits without a sign.
    speed = megabits / 1000 if megabits and megabits not in (2**16 - 1, 2**32 - 1) else None
    device = os.path.realpath(f"{folder}/device")
    return NetworkPort(component, state, speed, device, bond, _has_been_up(folder), False, counters)


def _infiniband(sys: str) -> Iterator[NetworkPort]:
    for adapter in names(f"{sys}/class/infiniband"):
        home = f"{sys}/class/infiniband/{adapter}"
        if not _is_own_hardware(home):
            continue
        for port in names(f"{home}/ports"):
            folder, component = f"{home}/ports/{port}", f"nic/{adapter}:{port}"
            if text(f"{folder}/link_layer") == "Ethernet":  # RoCE, which its network port covers
                continue
            device = os.path.realpath(f"{home}/device")
            state = text(f"{folder}/state")[:1]
            if state in ("4", "5"):
                # Only now, since reading a restricted port's counters makes mlx5 log errors.
                counters = read_counters(folder, component, _INFINIBAND_COUNTERS)
                rate = number(f"{folder}/rate")
                yield NetworkPort(component, "up", rate, device, counters=counters)
            else:
                linked = state in ("2", "3")  # INIT or ARMED
                yield NetworkPort(component, "down", None, device, awaits_manager=linked)

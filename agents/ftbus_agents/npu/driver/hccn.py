"""Asks the driver's hccn_tool about an Ascend 950's network ports, which DCMI does not list."""

import shutil
import subprocess
from typing import NamedTuple

INSTALLED = "/usr/local/Ascend/driver/tools/hccn_tool"
_TIMEOUT_S = 3


class Ascend950Port(NamedTuple):
    """One row of `hccn_tool -g -dev_info`."""

    die: int
    port: int
    kind: str  # UB, or ETH for one of the bonded pair
    is_up: bool
    is_optical: bool


def find_tool() -> str | None:
    return shutil.which("hccn_tool") or shutil.which(INSTALLED)


def parse_ports(table: str) -> list[Ascend950Port]:
    # The columns are | UdieID | PortID | Speed | PortType | Link Status | Media Type |
    ports = []
    for line in table.splitlines():
        match [cell.strip() for cell in line.split("|")[1:]]:
            case [die, port, _, kind, "UP" | "DOWN" as link, *media] if _are_numbers(die, port):
                ports.append(
                    Ascend950Port(int(die), int(port), kind, link == "UP", "Optical" in media)
                )
    return ports


def _are_numbers(*cells: str) -> bool:
    return all(cell.isdecimal() and len(cell) < 10 for cell in cells)


def bonded_ports_down(logic_id: int) -> int | None:
    """Return how many of the chip's bonded Ethernet ports are down, or None if that is unknown."""
    command = [find_tool() or INSTALLED, "-g", "-dev_info", "-i", str(logic_id)]
    try:
        table = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_S).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    bonded = [port for port in parse_ports(table.decode(errors="replace")) if port.kind == "ETH"]
    return sum(not port.is_up for port in bonded) if bonded else None

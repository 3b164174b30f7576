"""Asks the driver's hccn_tool about an Ascend 950's network ports, which DCMI does not list."""

import shutil
import subprocess

_INSTALLED = "/usr/local/Ascend/driver/tools/hccn_tool"
_TIMEOUT_S = 3


def bonded_ports_down(logic_id: int) -> int | None:
    """Return how many of the chip's bonded Ethernet ports are down, or None if that is unknown."""
    command = [shutil.which("hccn_tool") or _INSTALLED, "-g", "-dev_info", "-i", str(logic_id)]
    try:
        table = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_S).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    # The columns are | UdieID | PortID | Speed | PortType | Link Status | Media Type |
    rows = [[cell.strip() for cell in line.split(b"|")[4:6]] for line in table.splitlines()]
    down, up = rows.count([b"ETH", b"DOWN"]), rows.count([b"ETH", b"UP"])
    return down if down or up else None

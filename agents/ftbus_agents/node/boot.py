"""The node's boot id. A new one is the only proof that the node has rebooted."""

import uuid
from pathlib import Path

from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.simulator import SimulatedHardware

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # a container sees its host's


def read_boot_id(settings: AgentSettings) -> str:
    """Return the kernel's boot id. A simulated node derives a new one at each simulated boot."""
    real = _BOOT_ID.read_text().strip()
    if not isinstance(settings.chips, SimulatedChips):
        return real
    boots = SimulatedHardware.create(settings.chips).machine().boots
    return str(uuid.uuid5(uuid.UUID(real), f"{settings.node}/{boots}")) if boots else real

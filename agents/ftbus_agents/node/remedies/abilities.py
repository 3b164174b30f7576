"""What the inventory says about repairs: the boot id, the remedies, and cards that are new.

The controller drains a node only for a remedy that it lists here.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ftbus.events.catalog import npu, repairs
from ftbus_agents.host.remedies import RemedySettings
from ftbus_agents.node.boot import read_boot_id
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.settings import AgentSettings

log = logging.getLogger(__name__)

# A new card holds its node for a burn-in. With no controller to order one, that must end.
_NOTICE_S = 120.0


@dataclass(eq=False)
class NodeAbilities:
    """Adds its fields to each inventory. Its state is which chips are listed as replaced."""

    settings: AgentSettings
    bus: BusView
    read_commands: Callable[[], RemedySettings]  # as the health file has them now
    on_change: Callable[[], None]  # the inventory must be published again

    def __post_init__(self) -> None:
        self.boot_id = read_boot_id(self.settings)
        self._forgetting = False
        self._warned_of: Sequence[str] | None = None
        self._notice: asyncio.TimerHandle | None = None

    @property
    def commands(self) -> RemedySettings:
        return self.read_commands()

    @property
    def remedies(self) -> tuple[str, ...]:
        """A reset and a power cycle need no command, and a simulated node can always reboot."""
        can_reboot = self.commands.reboot or self.settings.simulated
        optional = {"reboot": can_reboot, "burn-in": self.commands.burn_in}
        return ("reset", "power-cycle", *(name for name, can in optional.items() if can))

    def inventory_fields(
        self, last: npu.Inventory | None, chips: Sequence[npu.Chip]
    ) -> dict[str, Any]:
        """A new card is named in the very inventory that first shows it, so no job slips in."""
        fields: dict[str, Any] = {"boot_id": self.boot_id, "remedies": self.remedies}
        self._warn_of_real_reboot()
        if self.commands.burn_in:
            before = {chip.device: chip.die_id for chip in last.chips} if last else {}
            kept = () if self._forgetting or not last else last.replaced or ()
            new = (
                c.device for c in chips if c.die_id and before.get(c.device) not in (None, c.die_id)
            )
            fields["replaced"] = tuple(sorted({*kept, *new})) or None
            fields["burn_in_s"] = self.commands.burn_in_timeout
        return fields

    def _warn_of_real_reboot(self) -> None:
        """A trial on a head node may well have been given the health file of a real node."""
        command = self.commands.reboot
        if self.settings.simulated and command and command != self._warned_of:
            self._warned_of = command
            log.warning("the node is simulated, but a reboot would really run %s", command[0])

    def bus_changed(self) -> None:
        """Stop listing new cards once the controller has noted them, or has had the time to."""
        if not any(each.replaced for _, each in self.bus.open(npu.NPU_INVENTORY)):
            self.close()
        elif any(each.burn_in_due for _, each in self.bus.open(repairs.REPAIR_RECORDED)):
            self.forget_replaced()
        elif self._notice is None:
            self._notice = asyncio.get_running_loop().call_later(_NOTICE_S, self.forget_replaced)

    def forget_replaced(self) -> None:
        self.close()
        self._forgetting = True
        self.on_change()
        self._forgetting = False

    def close(self) -> None:
        if self._notice:
            self._notice.cancel()
        self._notice = None

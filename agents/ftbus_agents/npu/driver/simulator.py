"""The simulated driver: `interface.Driver` over `Silicon`, with the real one's habits."""

import threading
import time
from pathlib import Path

from ftbus_agents.npu.driver.interface import (
    BOOTED,
    Absent,
    AlarmHandler,
    Facts,
    Slot,
    Status,
)
from ftbus_agents.npu.driver.silicon import DESCRIPTION, Silicon

_UNINITIALISED, _OS_UP = 0, 3


class Simulator:
    """A simulated chip's logic id is its physical id."""

    def __init__(self, folder: Path) -> None:
        self._silicon = Silicon(folder)

    def open(self) -> list[Slot]:
        return [self._silicon.slot(device) for device in range(len(self._silicon.chips))]

    def count(self) -> int | None:
        return len(self._silicon.chips)

    def physical_id(self, slot: Slot) -> int:
        return slot.logic_id

    def describe(self, slot: Slot) -> Facts:
        self._silicon.refresh()
        return self._silicon.facts(slot.logic_id)

    def read(self, slot: Slot) -> Status | Absent:
        chip = self._silicon.chip(slot.logic_id)
        if time.time() < chip.boot_ends:
            return Absent("the chip is not ready")
        codes = {int(code, 16): DESCRIPTION for code in chip.faults}
        die_id = self._silicon.facts(slot.logic_id)["die_id"]
        return Status(max(chip.faults.values(), default=0), codes, die_id)

    def subscribe(self, handler: AlarmHandler) -> bool:
        if self._silicon.model == "310":
            return False
        callbacks = self._silicon.listen()

        def deliver() -> None:
            for device, code, assertion, severity in callbacks:
                handler(device, code, assertion, severity, DESCRIPTION)

        threading.Thread(target=deliver, daemon=True).start()
        return True

    def processes(self, slot: Slot) -> list[int]:
        return self._silicon.holders(slot.logic_id)

    def boot_status(self, slot: Slot) -> int:
        chip, now = self._silicon.chip(slot.logic_id), time.time()
        if now < (chip.boot_began + chip.boot_ends) / 2:
            return _UNINITIALISED
        return _OS_UP if now < chip.boot_ends else BOOTED

    def network_trouble(self, slot: Slot, had_address: bool) -> str | None:
        return None if self.boot_status(slot) == BOOTED else "unreachable"

    def reset(self, slot: Slot) -> None:
        self._silicon.reset(slot.logic_id)

    reset_out_of_band = reset

"""What the daemon is told, and what it is spared: repeats, and the noise of our own reset. Pure."""

from collections.abc import Callable

from ftbus.events.catalog.npu import Chip
from ftbus_agents.npu.driver.interface import DriverError
from ftbus_agents.npu.observations import (
    Alarm,
    ChipsFound,
    DriverRestored,
    Dropped,
    Observation,
    ProbeFailed,
    Reading,
)


class Reporter:
    def __init__(self, observe: Callable[[Observation], None]) -> None:
        self.chips: dict[int, Chip] = {}
        self.resetting: set[int] = set()  # these are never called dropped or unreadable
        self.booting: set[int] = set()  # and these lose their heartbeat, so alarms are noise too
        self._observe = observe
        self._inventory_told: ChipsFound | None = None
        self._failing: dict[int, ProbeFailed] = {}
        self._troubles: dict[str, ProbeFailed] = {}
        self._driver_told: ProbeFailed | DriverRestored | None = None

    def start_over(self) -> None:
        """Say everything again, changed or not."""
        self._inventory_told, self._driver_told = None, None
        self._failing.clear()
        self._troubles.clear()

    def inventory(self, found: ChipsFound) -> None:
        if not found.chips or found == self._inventory_told:
            return
        listed = {chip.device: chip for chip in found.chips}
        for device, chip in self.chips.items():
            if device not in listed and not found.may_hide(chip):
                self.chip(Dropped(device, "the driver no longer lists the chip"))
        self.chips = listed
        # A list that lacks a chip in mid-reset would say that it has gone missing.
        self._inventory_told = found if self.resetting <= listed.keys() else None
        if self._inventory_told:
            self._observe(found)

    def chip(self, news: Alarm | Reading | Dropped) -> None:
        if news.device not in self.chips or news.device in self.booting:
            return
        if isinstance(news, Dropped) and news.device in self.resetting:
            return
        if not isinstance(news, Alarm):
            self._failing.pop(news.device, None)
        self._observe(news)

    def chip_failed(self, device: int, error: DriverError) -> None:
        failure = ProbeFailed(device, error.call, error.reason)
        if device not in self.resetting and self._failing.get(device) != failure:
            self._failing[device] = failure
            self._observe(failure)

    def trouble(self, topic: str, error: DriverError) -> None:
        """The driver as a whole has failed, until every topic is `mended`."""
        self._troubles.pop(topic, None)
        self._troubles[topic] = ProbeFailed(None, error.call, error.reason)
        self.driver_state()

    def mended(self, topic: str) -> None:
        """Takes effect at the next `driver_state`."""
        self._troubles.pop(topic, None)

    def driver_state(self) -> None:
        if self._driver_told in self._troubles.values():
            return
        state = next(reversed(self._troubles.values()), None) or DriverRestored()
        if state != self._driver_told:
            self._driver_told = state
            self._observe(state)

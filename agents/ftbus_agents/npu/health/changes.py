"""Remembers which faults and failed probes have been reported, and collects what has changed."""

from dataclasses import dataclass

from ftbus.events.catalog.npu import Fault, ProbeFailure, Recovery


@dataclass(frozen=True, slots=True)
class HealthChanges:
    """Lists what one call of `NodeHealth` changed, for the caller to publish.

    It is false if nothing changed. Whenever it is true, the caller should store
    `NodeHealth.save()`.
    """

    # These are in order. A Fault opens or replaces the fault with its device and code, and a
    # Recovery ends it.
    faults: tuple[Fault | Recovery, ...] = ()
    probes_failed: tuple[ProbeFailure, ...] = ()
    probes_restored: tuple[int | None, ...] = ()  # devices; None is the driver as a whole
    # True if NodeHealth's `chips`, `all_read` or `in_maintenance` changed, or it forgot counters.
    inventory: bool = False

    def __bool__(self) -> bool:
        return bool(self.faults or self.probes_failed or self.probes_restored or self.inventory)


_NOTHING = HealthChanges()


class ReportedHealth:
    """Holds a node's open faults and failed probes, and their changes since the last `take`.

    A `NodeHealth` shares one with all its chips. Reporting the same thing again changes nothing.
    """

    def __init__(self) -> None:
        self.faults: dict[tuple[int, str], Fault] = {}
        self.probe_failures: dict[int | None, ProbeFailure] = {}
        self.inventory_changed = False
        self._faults: list[Fault | Recovery] = []
        self._probes: list[int | None] = []

    def fault(self, fault: Fault) -> None:
        key = fault.device, fault.code
        if self.faults.get(key) != fault:
            self.faults[key] = fault
            self._faults.append(fault)

    def recovery(self, recovery: Recovery) -> None:
        del self.faults[recovery.device, recovery.code]
        self._faults.append(recovery)

    def probe_failed(self, failure: ProbeFailure) -> None:
        if self.probe_failures.get(failure.device) != failure:
            self.probe_failures[failure.device] = failure
            self._probes.append(failure.device)

    def probe_restored(self, device: int | None) -> None:
        if self.probe_failures.pop(device, None):
            self._probes.append(device)

    def take(self) -> HealthChanges:
        """Return the changes since the last call, and start collecting again."""
        if not (self._faults or self._probes or self.inventory_changed):
            return _NOTHING
        failing = self.probe_failures
        changes = HealthChanges(
            tuple(self._faults),
            tuple(failing[device] for device in self._probes if device in failing),
            tuple(device for device in self._probes if device not in failing),
            self.inventory_changed,
        )
        self._faults, self._probes, self.inventory_changed = [], [], False
        return changes

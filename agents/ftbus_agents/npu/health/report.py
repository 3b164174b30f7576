"""What the core has said so far, and what it has yet to say."""

from dataclasses import dataclass

from ftbus.events.catalog.npu import Fault, ProbeFailure, Recovery


@dataclass(frozen=True, slots=True)
class Changes:
    """What one call changed. It is false if nothing did; whenever it is true, store `save()`."""

    # In order. A Fault opens or replaces that of its device and code, and a Recovery ends it.
    faults: tuple[Fault | Recovery, ...] = ()
    probes_failed: tuple[ProbeFailure, ...] = ()
    probes_restored: tuple[int | None, ...] = ()  # devices; None is the driver as a whole
    # `chips`, `all_read` or `in_maintenance` is different, or counters were forgotten.
    inventory: bool = False

    def __bool__(self) -> bool:
        return bool(self.faults or self.probes_failed or self.probes_restored or self.inventory)


_NOTHING = Changes()


class Report:
    """Holds the reported state, and collects each difference from it until `take`."""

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

    def take(self) -> Changes:
        if not (self._faults or self._probes or self.inventory_changed):
            return _NOTHING
        failing = self.probe_failures
        changes = Changes(
            tuple(self._faults),
            tuple(failing[device] for device in self._probes if device in failing),
            tuple(device for device in self._probes if device not in failing),
            self.inventory_changed,
        )
        self._faults, self._probes, self.inventory_changed = [], [], False
        return changes

"""The repair controller's metrics."""

import itertools
from typing import TYPE_CHECKING, Any, get_args

from ftbus import Event, catalog
from ftbus_agents.control.metrics import FaultTimes, reaction_time

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_RESULTS: dict[str, catalog.Kind[Any]] = {
    "done": catalog.resets.RESET_DONE,
    "failed": catalog.resets.RESET_FAILED,
    "refused": catalog.resets.RESET_REFUSED,
}
_REPAIR_RESULTS = {
    "done": catalog.repairs.REPAIR_DONE,
    "failed": catalog.repairs.REPAIR_FAILED,
    "refused": catalog.repairs.REPAIR_REFUSED,
}


class ResetMetrics:
    """Counts how remedies end, and times how long after its fault a chip is mended."""

    KINDS: tuple[catalog.Kind[Any], ...] = (
        catalog.resets.RESET_ORDERED,
        *_RESULTS.values(),
        *_REPAIR_RESULTS.values(),
    )

    def __init__(self, registry: "CollectorRegistry") -> None:
        from prometheus_client import Counter  # loaded only with --metrics

        self._onsets = FaultTimes()
        self._mended = reaction_time(registry, "reset", "From a fault to the end of its reset.")
        results = Counter("ftbus_resets", "Answered reset orders.", ["result"], registry=registry)
        self._results = [(kind, results.labels(name)) for name, kind in _RESULTS.items()]
        what = "Answered orders for a reboot, a power cycle or a burn-in."
        self._repairs = Counter("ftbus_repairs", what, ["remedy", "result"], registry=registry)
        for labels in itertools.product(get_args(catalog.repairs.NodeRemedy), _REPAIR_RESULTS):
            self._repairs.labels(*labels)  # a series that begins at 1 would show no increase

    def hear(self, event: Event) -> None:
        for name, result in _REPAIR_RESULTS.items():
            if repair := result.read(event):
                self._repairs.labels(repair.remedy, name).inc()
        if (order := catalog.resets.RESET_ORDERED.read(event)) and order.faults:
            self._onsets.note(event, min(fault.since for fault in order.faults))
        for kind, count in self._results:
            if kind.matches(event):
                count.inc()
        if catalog.resets.RESET_DONE.matches(event) and (onset := self._onsets.behind(event)):
            self._mended.observe(max(0.0, event.stored.timestamp() - onset))

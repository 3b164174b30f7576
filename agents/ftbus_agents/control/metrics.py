"""Times the reactions to a fault, from the log alone, so that the decisions measure nothing."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any, Protocol

import ftbus
from ftbus import catalog
from ftbus_agents.fleet.reading import over_gaps

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Histogram

REMEMBERED = 50_000
_BUCKETS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600)


class FaultTimes:
    """Remembers, by an event's id, when the fault behind that event began.

    The entries that have gone unused the longest are forgotten first.
    """

    def __init__(self) -> None:
        self._times: OrderedDict[str, float] = OrderedDict()

    def note(self, event: ftbus.Event, onset: float) -> None:
        self._times[event.id] = onset
        if len(self._times) > REMEMBERED:
            self._times.popitem(last=False)

    def behind(self, event: ftbus.Event) -> float | None:
        """When the fault began that led to this event, going by the event's `cause`."""
        if event.cause is None or event.cause not in self._times:
            return None
        self._times.move_to_end(event.cause)
        return self._times[event.cause]


def reaction_time(registry: "CollectorRegistry", until: str, help: str) -> "Histogram":
    from prometheus_client import Histogram  # loaded only with --metrics

    return Histogram(f"ftbus_fault_to_{until}_seconds", help, buckets=_BUCKETS_S, registry=registry)


class ControllerMetrics(Protocol):
    """A controller's metrics, which it keeps from the events of these kinds."""

    KINDS: tuple[catalog.Kind[Any], ...]

    def hear(self, event: ftbus.Event) -> None: ...


async def update_metrics(bus: ftbus.Bus, metrics: ControllerMetrics) -> None:
    async with bus.subscribe("name=" + "|".join(kind.name for kind in metrics.KINDS)) as events:
        async for event in over_gaps(events):
            metrics.hear(event)

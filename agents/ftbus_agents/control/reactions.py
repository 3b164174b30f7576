"""Times what follows from a fault, from the log alone: measuring stays out of the decisions."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Histogram

import ftbus
from ftbus import catalog

REMEMBERED = 50_000
_BUCKETS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600)


class Onsets:
    """When the fault behind an event began, by that event's id. The least used are forgotten."""

    def __init__(self) -> None:
        self._times: OrderedDict[str, float] = OrderedDict()

    def note(self, event: ftbus.Event, onset: float) -> None:
        self._times[event.id] = onset
        if len(self._times) > REMEMBERED:
            self._times.popitem(last=False)

    def behind(self, event: ftbus.Event) -> float | None:
        if event.cause is None or event.cause not in self._times:
            return None
        self._times.move_to_end(event.cause)
        return self._times[event.cause]


def reaction_time(registry: CollectorRegistry, until: str, help: str) -> Histogram:
    return Histogram(f"ftbus_fault_to_{until}_seconds", help, buckets=_BUCKETS_S, registry=registry)


async def follow(
    bus: ftbus.Bus, kinds: Iterable[catalog.Kind[Any]], hear: Callable[[ftbus.Event], None]
) -> None:
    async with bus.subscribe("name=" + "|".join(kind.name for kind in kinds)) as events:
        while True:
            with contextlib.suppress(ftbus.EventsMissed):
                hear(await anext(events))

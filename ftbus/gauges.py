"""Metrics that are read from a daemon's state at each scrape, and cost nothing in between."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


@dataclass(frozen=True, eq=False)
class CallbackCollector(Collector):
    """A Prometheus collector that calls `read` at each scrape."""

    read: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        return self.read()


def gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"ftbus_{name}", help, value)


def counter(name: str, help: str, value: float) -> Metric:
    return CounterMetricFamily(f"ftbus_{name}", help, value)


def gauges(name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
    """Return a gauge with one sample for each value of `label`."""
    family = GaugeMetricFamily(f"ftbus_{name}", help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family

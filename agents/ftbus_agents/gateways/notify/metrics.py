"""The notifier's Prometheus metrics, by destination."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, Metric

from ftbus.gauges import gauges
from ftbus_agents.gateways.notify.dispatcher import Dispatcher


def read_dispatchers(dispatchers: Sequence[Dispatcher]) -> Iterator[Metric]:
    by_name = {each.destination.name: each for each in dispatchers}
    waiting = {name: len(each.waiting) for name, each in by_name.items()}
    yield gauges("notify_waiting", "Pages and ends that are not delivered.", "destination", waiting)
    counts = CounterMetricFamily(
        "ftbus_notify_notices", "Pages and ends, by outcome.", labels=["destination", "result"]
    )
    for name, each in by_name.items():
        counts.add_metric([name, "delivered"], each.delivered)
        counts.add_metric([name, "refused"], each.refused)
    yield counts

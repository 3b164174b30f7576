"""The bridge's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from ftbus.gauges import counter, gauge
from ftbus_agents.gateways.mqtt.state import BridgeState


def read_bridge(state: BridgeState) -> Iterator[Metric]:
    yield gauge("mqtt_retained_conditions", "Conditions on the server.", state.conditions_retained)
    yield counter("mqtt_events", "Events that the server has acknowledged.", state.events_out)
    yield counter("mqtt_gaps", "Times that events were gone before they were read.", state.gaps)
    yield counter("mqtt_alarms", "Alarms that the bus has stored.", state.alarms_in)
    yield counter("mqtt_rejected_alarms", "Messages that were skipped.", state.alarms_rejected)

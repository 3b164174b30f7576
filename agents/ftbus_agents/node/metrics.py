"""What only the agent knows. Its faults are counted at the broker, with the fleet's."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from ftbus.gauges import gauge
from ftbus_agents.node.node import Node


def read_agent(node: Node) -> Iterator[Metric]:
    health = node.chips.health
    yield gauge("agent_spool_events", "Events that no broker has stored yet.", len(node.spool))
    yield gauge("agent_chips", "Chips in the inventory.", len(health.chips))
    yield gauge("agent_faults", "Open faults, whether stored yet or not.", len(health.faults))
    yield gauge("agent_local_clients", "Programs on the node socket.", len(node.socket.clients))

"""The metrics that only the agent knows. The broker exports those of the fleet's faults."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from ftbus.gauges import gauge
from ftbus_agents.node.daemon import NodeAgent


def read_agent(agent: NodeAgent) -> Iterator[Metric]:
    health = agent.chips.health
    yield gauge("agent_spool_events", "Events that no broker has stored yet.", len(agent.spool))
    yield gauge("agent_chips", "Chips in the inventory.", len(health.chips))
    yield gauge("agent_faults", "Open faults, whether stored yet or not.", len(health.faults))
    yield gauge("agent_local_clients", "Programs on the node socket.", len(agent.socket.clients))

"""The health of one node's chips, as a pure core: observations and the time in, changes out."""

from ftbus_agents.npu.health.node import NodeHealth
from ftbus_agents.npu.health.report import Changes

__all__ = ["Changes", "NodeHealth"]

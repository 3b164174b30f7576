"""This package turns the driver's observations into a node's open faults, each with a level.

It is pure: observations and the time go in, and changes come out. So the agent and the backtest run
the same code.

    node.py     is the entry point. It hands each observation to its chip, and handles what concerns
                the whole node: the list of chips, switch alarms, maintenance, saving and restoring.
    chip.py     decides when a fault on one chip opens, changes its level and ends.
    ports.py    derives the codes that say how serious an Ascend 950's dead port is.
    changes.py  remembers what has been reported, and collects the differences for the caller.
"""

from ftbus_agents.npu.health.changes import HealthChanges
from ftbus_agents.npu.health.node import NodeHealth

__all__ = ["HealthChanges", "NodeHealth"]

"""The old home of this name, until its importers have moved."""

from ftbus_agents.npu.driver.simulator import SimulatedHardware

Silicon = SimulatedHardware

"""The old home of these names, until their importers have moved."""

from ftbus_agents.npu.driver.config import DriverConfig, RealChips, SimulatedChips

Source = DriverConfig
__all__ = ["RealChips", "SimulatedChips", "Source"]

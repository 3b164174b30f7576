"""The old home of these names, until their importers have moved."""

from ftbus_agents.npu.driver.reset import ResetDone, ResetFailed, ResetOutcome, ResetRefused

__all__ = ["ResetDone", "ResetFailed", "ResetOutcome", "ResetRefused"]

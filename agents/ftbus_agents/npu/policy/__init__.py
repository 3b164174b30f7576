"""The fault policy: which level a code has, and when repeats or duration raise it."""

from ftbus_agents.npu.policy.load import check_policy, load_policy
from ftbus_agents.npu.policy.rules import Policy

__all__ = ["Policy", "check_policy", "load_policy"]

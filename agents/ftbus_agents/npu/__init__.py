"""Ascend chips: the driver binding, its simulator, the fault policy and rank tables."""

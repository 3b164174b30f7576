"""Remedies are what the agent does to mend its node, when the repair controller orders it."""

"""For your own tests: a real broker inside the test's process."""

from ftbus.testing.local import local_bus

__all__ = ["local_bus"]

"""The scheduler. The names in `__all__` are public: the client of the built-in back end."""

from ftbus_agents.scheduler.builtin.reports import Container
from ftbus_agents.scheduler.client import Client
from ftbus_agents.scheduler.clientjob import Job

__all__ = ["Client", "Container", "Job"]

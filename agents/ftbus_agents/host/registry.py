"""Lists the sources that a health file can switch on. A new source is one line here."""

from typing import Any

from ftbus_agents.host.source import HostSource

SOURCES: list[type[HostSource[Any]]] = []

"""Lists the sources that a health file can switch on. A new source is one line here."""

from typing import Any

from ftbus_agents.host.bmc.source import BmcSource
from ftbus_agents.host.kernel.source import KernelSource
from ftbus_agents.host.links.source import LinkSource
from ftbus_agents.host.mounts.source import MountSource
from ftbus_agents.host.rules import HealthRule, read_builtin_rules
from ftbus_agents.host.source import HostSource
from ftbus_agents.host.sysfs.source import SysfsSource

SOURCES: list[type[HostSource[Any]]] = [
    KernelSource,
    SysfsSource,
    MountSource,
    BmcSource,
    LinkSource,
]


def rules_of_all_sources() -> list[HealthRule]:
    files = dict.fromkeys(kind.rules_file for kind in SOURCES if kind.rules_file)
    return [rule for file in files for rule in read_builtin_rules(file)]

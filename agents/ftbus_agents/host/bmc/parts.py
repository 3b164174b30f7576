"""Judges the parts in Redfish resources by their own `Status`. It does no I/O.

A summary such as `HealthRollup` can say OK above a failing part, so it never clears one.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ftbus_agents.host.bmc.resources import Resource, link, objects, text
from ftbus_agents.host.bmc.symptoms import SUMMARY, Subsystem, state
from ftbus_agents.host.source import Symptom, SymptomKind

# The schemas whose resource is one part.
_PARTS: dict[str, Subsystem] = {
    "PowerSupply": "power",
    "Fan": "fan",
    "Memory": "memory",
    "Processor": "processor",
    "Drive": "drive",
}
_SENSORS: dict[str, Subsystem] = {"Temperature": "temperature", "Voltage": "voltage"}
# The schemas whose resource has lists of parts, and then those with a list of redundant groups.
_LISTS: dict[str, dict[str, Subsystem]] = {
    "Power": {"PowerSupplies": "power", "Voltages": "voltage"},
    "Thermal": {"Fans": "fan", "Temperatures": "temperature"},
    "SimpleStorage": {"Devices": "drive"},
}
_GROUPS: dict[str, tuple[str, Subsystem]] = {
    "Power": ("Redundancy", "power"),
    "Thermal": ("Redundancy", "fan"),
    "PowerSubsystem": ("PowerSupplyRedundancy", "power"),
    "ThermalSubsystem": ("FanRedundancy", "fan"),
}
_NOT_IN_SERVICE = ("Absent", "Disabled", "Starting", "Updating", "InTest")
_UNHEALTHY = ("Warning", "Critical")


class TypedResource(NamedTuple):
    """A resource, and the name of its schema."""

    schema: str
    fields: Resource


def judge_parts(resources: Iterable[TypedResource]) -> list[Symptom]:
    """Return what is wrong in these resources. Give a redundant group together with its members."""
    resources = list(resources)
    parts = [part for resource in resources for part in _parts_in(resource)]
    symptoms = [each for subsystem, part in parts if (each := _judge_part(subsystem, part))]
    lost = {link(part) for _, part in parts if _is_lost(part)} - {""}
    for schema, fields in resources:
        if schema in _GROUPS:
            key, subsystem = _GROUPS[schema]
            symptoms += filter(
                None, (_judge_group(subsystem, g, lost) for g in objects(fields, key))
            )
        elif schema == "ComputerSystem" and _health(fields) == "Critical":
            description = "the BMC gives the system's health as Critical"
            symptoms.append(Symptom(SUMMARY, "system", SymptomKind.HOLDS, description))
    return symptoms


def _parts_in(resource: TypedResource) -> Iterator[tuple[Subsystem, Resource]]:
    schema, fields = resource
    if schema in _PARTS:
        yield _PARTS[schema], fields
    elif schema == "Sensor" and (measured := _SENSORS.get(text(fields, "ReadingType"))):
        yield measured, fields
    for key, subsystem in _LISTS.get(schema, {}).items():
        yield from ((subsystem, part) for part in objects(fields, key))


def _judge_part(subsystem: Subsystem, part: Resource) -> Symptom | None:
    health, name = _health(part), _name(part)
    if text(part, "Status", "State") == "Disabled" and subsystem not in _SENSORS.values():
        # The firmware may have mapped it out. Either way, nothing runs on it.
        return state("warning", subsystem, f"{name} is disabled") if health in _UNHEALTHY else None
    if text(part, "Status", "State") in _NOT_IN_SERVICE:
        return None
    if health == "Critical":
        return state("failed", subsystem, f"{name} has health Critical")
    if part.get("FailurePredicted") is True:
        return state("warning", subsystem, f"{name} is predicted to fail")
    return (
        state("warning", subsystem, f"{name} has health Warning") if health == "Warning" else None
    )


def _judge_group(subsystem: Subsystem, group: Resource, lost: set[str]) -> Symptom | None:
    """Tell a lost redundancy from a lost function.

    Vendors call either one Critical, and some count the spares among the members needed. So the
    function is lost only if several members are, and fewer work than a group with spares needs.
    """
    if _health(group) not in _UNHEALTHY or text(group, "Status", "State") in _NOT_IN_SERVICE:
        return None
    members = {
        link(each) for key in ("RedundancySet", "RedundancyGroup") for each in objects(group, key)
    }
    needed = group.get("MinNumNeeded") or group.get("MinNeededInGroup")
    working, name = len(members - lost), _name(group)
    if isinstance(needed, int) and working < needed < len(members) and _health(group) == "Critical":
        counts = f"{working} of {len(members)} work, and {needed} are needed"
        return state("insufficient", subsystem, f"{name}: {counts}")
    return state("redundancy-lost", subsystem, f"{name} has lost its redundancy")


def _is_lost(part: Resource) -> bool:
    """An empty bay does not count: a group may list more of them than were ever filled."""
    return _health(part) == "Critical" and text(part, "Status", "State") != "Absent"


def _health(resource: Mapping[str, object]) -> str:
    return text(resource, "Status", "Health")


def _name(part: Resource) -> str:
    """Return the part's name, with its id, since some BMCs give all parts of a kind one name."""
    name = text(part, "DeviceLocator") or text(part, "Name") or text(part, "FanName")
    identity = text(part, "Id") or text(part, "MemberId")
    return (name if identity in name else f"{name} ({identity})".lstrip())[:100] or "a part"

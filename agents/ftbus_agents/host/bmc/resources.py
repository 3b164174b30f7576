"""Reads the fields of Redfish resources. Any may be missing, null or of the wrong type."""

from typing import Any

from ftbus_agents.host.source import CannotRead

Resource = dict[str, Any]


class NoReply(CannotRead):
    """A request may have reached the BMC, but no whole reply came."""


class BadResource(CannotRead):
    """The BMC answers, but this one resource cannot be had."""


class NoSuchResource(BadResource):
    """The BMC links to a resource that it does not have, as many do."""


def dig(value: object, *keys: str) -> Any:
    """Return a nested field, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text(value: object, *keys: str) -> str:
    """Return a nested string, or an empty one."""
    found = dig(value, *keys)
    return found if isinstance(found, str) else ""


def objects(value: object, *keys: str) -> list[Resource]:
    """Return the objects in a nested list."""
    found = dig(value, *keys)
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def link(value: object, *keys: str) -> str:
    """Return the address that a nested object links to, or an empty string."""
    return text(value, *keys, "@odata.id")

"""Decides which MQTT messages may become events, and turns those into drafts."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from ftbus import Draft, InvalidInput, catalog
from ftbus.textfile import decode_text, parse_json, parse_time
from ftbus_agents.gateways.mqtt.messages import is_from_a_bridge

MESSAGE_BYTES = 256 * 1024

_SWITCH_FAULT = catalog.npu.SWITCH_FAULT
_BUILT_IN_REGION = "ftb."
_SPACE = re.compile(r"\w+\.\w+\.\w+", re.ASCII)
_SPACE_PATTERN = re.compile(r"(\w+|\*)\.(\w+|\*)\.(\w+|\*)", re.ASCII)
# No job, attempt or ranks: a rank obeys events for its job, which would make an alarm an order.
_FIELDS = ("space", "name", "severity", "node", "condition", "closes", "time", "payload")


class AllowedSpaces:
    """The patterns of `--in-space`, which name the event spaces that alarms may enter."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(map(_checked_pattern, patterns))

    def check(self, space: str) -> None:
        if not _SPACE.fullmatch(space):
            raise InvalidInput(f"the topic's space {space!r} must be region.category.component")
        _refuse_built_in(space)
        # A switch alarm can stop a job, so no wildcard lets one in by accident.
        if space == _SWITCH_FAULT.space:
            allowed = space in self.patterns
        else:
            allowed = any(fnmatchcase(space, pattern) for pattern in self.patterns)
        if not allowed:
            raise InvalidInput(f"the space {space} is not allowed by --in-space")


def _checked_pattern(text: str) -> str:
    if not _SPACE_PATTERN.fullmatch(text):
        raise InvalidInput(
            f"--in-space takes region.category.component, such as site.bmc.*, not {text!r}"
        )
    pattern = ".".join("*" if part == "all" else part for part in text.lower().split("."))
    _refuse_built_in(pattern)
    return pattern


def _refuse_built_in(space: str) -> None:
    if space.startswith(_BUILT_IN_REGION) and space != _SWITCH_FAULT.space:
        raise InvalidInput(
            f"{space} is built in; of the region ftb, MQTT may reach {_SWITCH_FAULT.space} only"
        )


def read_alarm(space: str, body: bytes, allowed: AllowedSpaces) -> Draft | None:
    """Turn a message into a draft, or raise InvalidInput.

    It returns None for a bridge's own output, which would otherwise go round in a loop. The fields'
    values are left to the bus, which checks them for every draft.
    """
    fields = _fields_of(body)
    if is_from_a_bridge(fields):
        return None
    space = space.lower()
    allowed.check(space)
    if unknown := sorted(fields.keys() - _FIELDS):
        raise InvalidInput(
            f"an alarm has no field {unknown[0]!r}; it takes {', '.join(_FIELDS)}, "
            "and your own data goes in the payload"
        )
    if str(fields.pop("space", space)).lower() != space:
        raise InvalidInput(f"the message names another space than its topic, {space}")
    if not isinstance(fields.get("name"), str):
        raise InvalidInput('an alarm needs a name, such as "name": "FAN_FAILED"')
    for key in ("node", "condition"):
        if type(fields.get(key)) is int:
            fields[key] = str(fields[key])
    if type(fields.get("closes", False)) is not bool:
        raise InvalidInput("closes must be true or false")
    if "time" in fields:
        fields["time"] = parse_time(fields["time"])
    draft = Draft(space, **fields)
    _check_name(draft)
    return draft


def _fields_of(body: bytes) -> dict[str, Any]:
    if len(body) > MESSAGE_BYTES:
        raise InvalidInput(f"the message is {len(body):,} bytes; the limit is {MESSAGE_BYTES:,}")
    # Firmware that is written in C often sends a string's terminator too.
    document = parse_json(decode_text(body, "the message").rstrip("\0"), "the message")
    if not isinstance(document, dict):
        raise InvalidInput("the message must be one JSON object")
    fields = {key.lower(): value for key, value in document.items()}
    if len(fields) < len(document):
        raise InvalidInput("a field is given twice, in two spellings")
    return {key: value for key, value in fields.items() if value is not None}


def _check_name(draft: Draft) -> None:
    """Refuse every built-in event but a complete SWITCH_FAULT in its own space."""
    name = draft.name.upper()
    if draft.space != _SWITCH_FAULT.space:
        kind = catalog.KINDS.get(name)  # a site may have had its own NODE_FAULT before we did
        if (kind and kind.guarded_everywhere) or name.startswith("FTB_"):
            raise InvalidInput(f"{name} is a built-in event, which MQTT may not raise here")
    elif name != _SWITCH_FAULT.name:
        raise InvalidInput(f"{draft.space} takes {_SWITCH_FAULT.name} only")
    elif draft.node is None or draft.condition is None:
        raise InvalidInput(f"{name} needs a node and a condition")
    elif not draft.closes and not _has_code(draft.payload):
        raise InvalidInput(f'{name} needs its code as text: "payload": {{"code": "..."}}')


def _has_code(payload: object) -> bool:
    return isinstance(payload, dict) and isinstance(payload.get("code"), str)

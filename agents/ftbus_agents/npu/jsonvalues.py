"""Reads values from Huawei's JSON files, where keys come in any case and numbers may be quoted."""

import json
import re
from typing import Any

from ftbus.errors import InvalidInput

_WHOLE = re.compile(r"([+-]?[0-9]{1,20})(?:\.0*)?")
_SHOWN_CHARS = 60


def fields_of(value: object, where: str) -> dict[str, Any]:
    """Return a JSON object with its keys in lower case, and without its nulls.

    Raises InvalidInput, beginning with `where`, if it is no object or gives one key two values.
    """
    if not isinstance(value, dict):
        raise InvalidInput(f"{where}: expected an object in {{ }}, not {show(value)}")
    fields: dict[str, Any] = {}
    for key, each in value.items():
        if each is None:
            continue
        first = fields.setdefault(key.strip().lower(), each)
        if first is not each and first != each:  # NaN differs from itself
            raise InvalidInput(f"{where}: the key {show(key)} is given in two spellings; keep one")
    return fields


def whole_number(value: object) -> int | None:
    """Return the integer that 3, 3.0 or "3" stands for, or None for anything else."""
    digits = _WHOLE.fullmatch(str(value).strip()) if isinstance(value, str | int | float) else None
    return int(digits[1]) if digits else None


def show(value: object) -> str:
    """Spell a value for a message: short, on one line, and with no control characters."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}..."

"""Reads text and JSON files as people really save them. Errors name the file and the place."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from ftbus.errors import InvalidInput


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and end every line with a plain newline.

    `json.detect_encoding` goes by the byte-order mark, or else by where the zero bytes of the first
    character lie. That suits any text that starts with an ASCII character, JSON or not. It never
    guesses a code page, so a file in one is refused rather than misread. `source` names the data in
    errors.
    """
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidInput(
            f"{source}, line {line}: not UTF-8 or UTF-16 text; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, source: str, *, first_line: int = 1) -> Any:
    """Parse JSON, refusing a key that an object gives twice with different values.

    Errors name `source`, and count lines from `first_line`, for text that is part of a file.
    """

    def refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            first = result.setdefault(key, value)
            if first is not value and first != value:
                where = source if "\n" in text.strip() else f"{source}, line {first_line}"
                raise InvalidInput(f"{where}: the key {key!r} is given twice; keep one")
        return result

    if not text.strip():
        raise InvalidInput(f"{source} is empty")
    try:
        return json.loads(text, object_pairs_hook=refuse_duplicates)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InvalidInput(f"{source}, {place}: not valid JSON: {error.msg}") from None
    except InvalidInput:
        raise
    except (RecursionError, ValueError):
        raise InvalidInput(f"{source}: nested too deeply, or a number is too long") from None


def parse_time(value: Any) -> datetime:
    """Parse the `time` field of an event that a user wrote as JSON."""
    try:
        return datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise InvalidInput("time must be like 2026-01-31T09:30:00Z") from None

"""Reads text and JSON files as people really save them. Errors name the file and the place."""

import codecs
import json
from pathlib import Path
from typing import Any

from ftbus.errors import InvalidInput

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and end every line with a plain newline."""
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidInput(
            f"{source}, line {line}: not UTF-8 or UTF-16 text; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # These files start with an ASCII character, so a zero byte betrays unmarked UTF-16.
    if data[1:2] == b"\0":
        return "utf-16-le"
    if data[:1] == b"\0":
        return "utf-16-be"
    return "utf-8-sig"


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, source: str, *, first_line: int = 1) -> Any:
    """Parse JSON, refusing a key that an object gives twice with different values."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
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
        return json.loads(text, object_pairs_hook=unambiguous)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InvalidInput(f"{source}, {place}: not valid JSON: {error.msg}") from None
    except InvalidInput:
        raise
    except (RecursionError, ValueError):
        raise InvalidInput(f"{source}: nested too deeply, or a number is too long") from None

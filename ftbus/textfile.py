"""Reads text, JSON and TOML files as people really save them. Errors name the file and the place.

Size, nesting and the length of numbers are limited here, so that no caller need think of them.
"""

import contextlib
import json
import re
import tomllib
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from ftbus import limits
from ftbus.errors import InvalidInput

_CHUNK_BYTES = 2**20
_NOT_TEXT = bytes(8)  # even UTF-32 has at most six zero bytes in a row
_TOO_LARGE_A_NUMBER = 10**limits.NUMBER_DIGITS
# A dotted key is nesting too, and tomllib's time and memory grow with the square of its length.
_DEEP_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)"""
    f"{{{limits.DOCUMENT_DEPTH}}}"
)


def read_text(path: Path, max_bytes: int = limits.FILE_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), max_bytes)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def read_stream(file: BinaryIO, source: str, max_bytes: int) -> str:
    """Read to the end, but stop as soon as the data is too long or is plainly not text.

    A device or a pipe has no size to ask for, and may have no end.
    """
    data = bytearray()
    while chunk := file.read(_CHUNK_BYTES):
        data += chunk
        if len(data) > max_bytes:
            raise _too_large(source, max_bytes)
        if len(chunk) == _CHUNK_BYTES and _NOT_TEXT in chunk:
            raise InvalidInput(f"{source} is not text: it holds a run of zero bytes")
    return decode_text(data, source)


def check_small_files(*paths: Path | None) -> None:
    """Refuse a device or a large file that a library, such as OpenSSL, would read to its end."""
    for path in filter(None, paths):
        with contextlib.suppress(OSError):  # the library will say what is wrong
            if path.is_char_device() or path.is_block_device():
                raise InvalidInput(f"{path} is a device, not a file")
            if path.stat().st_size > limits.FILE_BYTES:
                raise _too_large(str(path), limits.FILE_BYTES)


def _too_large(source: str, max_bytes: int) -> InvalidInput:
    return InvalidInput(f"{source} is too large: the limit is {max_bytes // 2**20} MiB")


def decode_text(data: bytes | bytearray, source: str) -> str:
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


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), str(path))


def parse_toml(text: str, source: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise _past_limits(source)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        end = f"the end, in line {len(text.rstrip().splitlines())}"
        why = str(error).replace("end of document", end)
        raise InvalidInput(f"{source}: not valid TOML: {why}") from None
    except (RecursionError, ValueError):
        raise _past_limits(source) from None
    _check_limits(document, source)
    return document


def read_json(path: Path, max_bytes: int = limits.FILE_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes), str(path))


def parse_json(text: str, source: str, *, first_line: int = 1) -> Any:
    """Parse JSON, refusing a key that an object gives twice with different values.

    Errors name `source`, and count lines from `first_line`, for text that is part of a file.
    """

    where = source if "\n" in text.strip() else f"{source}, line {first_line}"

    def refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            first = result.setdefault(key, value)
            if first is not value and first != value:
                raise InvalidInput(f"{where}: the key {key!r} is given twice; keep one")
        return result

    if not text.strip():
        raise InvalidInput(f"{source} is empty")
    try:
        document = json.loads(text, object_pairs_hook=refuse_duplicates)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InvalidInput(f"{source}, {place}: not valid JSON: {error.msg}") from None
    except InvalidInput:
        raise
    except (RecursionError, ValueError):
        raise _past_limits(where) from None
    _check_limits(document, where)
    return document


def _check_limits(document: object, source: str) -> None:
    """Refuse what a parser took, but what could not be printed, compared or made a float."""
    level = [document]
    for _ in range(limits.DOCUMENT_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if type(value) is dict:
                below += value.values()
            elif type(value) is list:
                below += value
            elif type(value) is int and abs(value) >= _TOO_LARGE_A_NUMBER:
                raise _past_limits(source)
        if not (level := below):
            return
    raise _past_limits(source)


def _past_limits(source: str) -> InvalidInput:
    return InvalidInput(
        f"{source}: nested too deeply, or a number is too long; the limits are "
        f"{limits.DOCUMENT_DEPTH} levels and {limits.NUMBER_DIGITS} digits"
    )


def parse_time(value: Any) -> datetime:
    """Parse the `time` field of an event that a user wrote as JSON."""
    try:
        return datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise InvalidInput("time must be like 2026-01-31T09:30:00Z") from None

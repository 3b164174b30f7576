"""What the ConfigMaps share. Readers encode what they parsed again in Go, and compare hashes."""

import hashlib
import json
from enum import StrEnum
from typing import Any

_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}


class Version(StrEnum):
    V6_RC3 = "6.0.0-RC3"
    V6 = "6.0.0"
    MASTER = "master"


def go_json(value: Any) -> str:
    """As Go's encoding/json. Keys keep their order, as a struct's do: sort a map's first."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).translate(_GO_ESCAPES)


def check_code(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def hex_code(code: str) -> str:
    return code.lstrip("0")

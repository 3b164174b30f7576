"""The encoding that all of MindCluster's ConfigMaps share.

Their readers encode what they have parsed again, in Go, and compare its hash with the check code.
So our JSON must match Go's byte for byte.
"""

import hashlib
import json
from enum import StrEnum
from typing import Any

_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}


class Version(StrEnum):
    """A release of MindCluster. Each has its own set of fields."""

    V6_RC3 = "6.0.0-RC3"
    V6 = "6.0.0"
    MASTER = "master"


def go_json(value: Any) -> str:
    """Encode as Go's encoding/json does. Keys keep their order, so sort those of a Go map first."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).translate(_GO_ESCAPES)


def check_code(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()

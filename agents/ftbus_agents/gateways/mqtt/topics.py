"""The topic tree, which docs/reference/mqtt.md describes for users."""

import re
from urllib.parse import quote

from ftbus import ConditionKey, Event, InvalidInput

ABSENT = "-"
# With the bus's own limits on names, this keeps every topic within MQTT's 65,535 bytes and
# Mosquitto's 200 levels, so that no name is ever cut.
PREFIX_CHARS = 255

# A server may drop a client whose topic holds a control character or a Unicode noncharacter.
_PLANE_ENDS = "".join(chr(plane << 16 | low) for plane in range(17) for low in (0xFFFE, 0xFFFF))
_SPECIAL = re.compile(rf"[/+#$%\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_PLANE_ENDS}]")


def level(name: str | None) -> str:
    """Write a user's name as one topic level. Percent-decoding gives the name back."""
    if name is None:
        return ABSENT
    if name == ABSENT:
        return "%2D"
    return _SPECIAL.sub(lambda special: quote(special[0], safe=""), name)


class Topics:
    """Names every topic under one bridge's prefix."""

    def __init__(self, prefix: str) -> None:
        is_plain = all(each and not _SPECIAL.search(each) for each in prefix.split("/"))
        if len(prefix) > PREFIX_CHARS or not is_plain:
            raise InvalidInput(
                f"the prefix {prefix!r} must be like ftbus or site/hall2/ftbus: no empty "
                f"level, no +, #, $ or %, and {PREFIX_CHARS} characters at most"
            )
        self.prefix = prefix
        self.status = f"{prefix}/status"
        self.gaps = f"{prefix}/gaps"
        self.rejected = f"{prefix}/rejected"
        self.all_conditions = f"{prefix}/conditions/+/+/+"
        self.all_alarms = f"{prefix}/in/#"

    def event(self, event: Event) -> str:
        # The bus ignores the case of spaces and names, and MQTT does not.
        kind = f"{event.space.lower()}/{event.name.upper()}/{event.severity}"
        return f"{self.prefix}/events/{kind}/{level(event.node)}/{level(event.job)}"

    def condition(self, key: ConditionKey) -> str:
        return f"{self.prefix}/conditions/{key.space}/{level(key.node)}/{level(key.condition)}"

    def space_of_alarm(self, topic: str) -> str:
        if not topic.startswith(f"{self.prefix}/in/"):
            raise InvalidInput(f"the topic must be {self.prefix}/in/SPACE")
        return topic.removeprefix(f"{self.prefix}/in/").partition("/")[0]

"""The topic tree, which docs/mqtt.md describes for users."""

import re
from dataclasses import dataclass

from ftbus import ConditionKey, Event, InvalidInput

ABSENT = "-"
# With the bus's own limits on names, this keeps every topic within MQTT's 65,535 bytes and
# Mosquitto's 200 levels, so that no name is ever cut.
PREFIX_CHARS = 255

# A server may drop a client whose topic holds a control character or a Unicode noncharacter.
_PLANE_ENDS = "".join(chr(plane << 16 | low) for plane in range(17) for low in (0xFFFE, 0xFFFF))
_SPECIAL = re.compile(rf"[/+#$%\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_PLANE_ENDS}]")


def level(name: str | None) -> str:
    """A user's name as one topic level. Percent-decoding gives the name back."""
    if name is None:
        return ABSENT
    if name == ABSENT:
        return _percent_encoded(name)
    return _SPECIAL.sub(lambda special: _percent_encoded(special[0]), name)


def _percent_encoded(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode())


@dataclass(frozen=True, slots=True)
class Topics:
    prefix: str

    def __post_init__(self) -> None:
        levels = self.prefix.split("/")
        if len(self.prefix) > PREFIX_CHARS or any(
            not each or _SPECIAL.search(each) for each in levels
        ):
            raise InvalidInput(
                f"the prefix {self.prefix!r} must be like ftbus or site/hall2/ftbus: no empty "
                f"level, no +, #, $ or %, and {PREFIX_CHARS} characters at most"
            )

    @property
    def status(self) -> str:
        return f"{self.prefix}/status"

    @property
    def gaps(self) -> str:
        return f"{self.prefix}/gaps"

    @property
    def rejected(self) -> str:
        return f"{self.prefix}/rejected"

    @property
    def all_conditions(self) -> str:
        return f"{self.prefix}/conditions/+/+/+"

    @property
    def all_alarms(self) -> str:
        return f"{self.prefix}/in/#"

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

"""This module defines the event, and the draft from which one is published.

An event that names a `condition` opens it: the broker remembers that event as a lasting fact, such
as a fault or a hold, until another event with the same key replaces it or `closes` it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple, Self

from ftbus import limits
from ftbus.errors import InvalidInput
from ftbus.events.models import ConfigDict, DeferredModel, Field, StrictBool, StringConstraints


class OrderedNames(StrEnum):
    """The members of such an enum compare in the order of their definition.

    A name is read in upper or lower case.
    """

    _position: int

    def __init__(self, _value: str) -> None:
        self._position = len(type(self).__members__)

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((each for each in cls if each.lower() == str(value).lower()), None)

    def _position_of(self, other: str) -> int:
        # Calling an enum is slow, even with one of its own members.
        return (other if isinstance(other, type(self)) else type(self)(other))._position

    def __lt__(self, other: str) -> bool:
        return self._position < self._position_of(other)

    def __le__(self, other: str) -> bool:
        return self._position <= self._position_of(other)

    def __gt__(self, other: str) -> bool:
        return self._position > self._position_of(other)

    def __ge__(self, other: str) -> bool:
        return self._position >= self._position_of(other)


class Severity(OrderedNames):
    """A severity says how bad an event is, under FTB's names.

    Severities are ordered, so that you can write `event.severity >= "error"`.
    """

    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    FATAL = "fatal"


class Role(StrEnum):
    """A role says in what capacity an event was published. The broker vouches for it."""

    AGENT = "agent"
    CONTROLLER = "controller"
    OPERATOR = "operator"
    PUBLISHER = "publisher"
    READER = "reader"
    LOCAL = "local"  # a program on a node socket
    BROKER = "broker"


class ConditionKey(NamedTuple):
    """Events with equal keys are about the same condition. The space is in lower case."""

    space: str
    node: str | None
    condition: str


WORD_PATTERN = r"[A-Za-z0-9_]+"
SPACE_PATTERN = r"\.".join([WORD_PATTERN] * 3)
NAME_PATTERN = r"[^\x00-\x1f\x7f-\x9f]+"


def _text(pattern: str, most: int) -> StringConstraints:
    return StringConstraints(strict=True, pattern=f"^{pattern}$", max_length=most)


Name = Annotated[str, _text(NAME_PATTERN, limits.NAME_CHARS)]


class Event(DeferredModel):
    """An event is one entry of the bus's log. docs/reference/events.md describes each field."""

    model_config = ConfigDict(frozen=True)

    seq: int = 0
    id: Name
    time: datetime
    stored: datetime
    space: Annotated[str, _text(SPACE_PATTERN, limits.WORD_CHARS)]
    name: Annotated[str, _text(WORD_PATTERN, limits.WORD_CHARS)]
    severity: Severity
    node: Name | None = None
    client: Name | None = None
    user: Name | None = None
    role: str | None = None
    job: Name | None = None
    attempt: Name | None = None
    ranks: tuple[Annotated[int, Field(strict=True, ge=0, lt=limits.RANKS)], ...] = ()
    owner: Name | None = None
    condition: Annotated[str, _text(NAME_PATTERN, limits.CONDITION_CHARS)] | None = None
    closes: StrictBool = False
    cause: Name | None = None
    payload: dict[str, Any] = Field(default_factory=dict)

    @property
    def key(self) -> ConditionKey | None:
        """The condition that this event opens, replaces or closes."""
        if self.condition is None:
            return None
        return ConditionKey(self.space.lower(), self.node, self.condition)

    def __hash__(self) -> int:
        return hash((self.seq, self.id))


Expectation = Event | Literal["absent"] | None


_NO_PAYLOAD: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, init=False)
class Draft:
    """A draft is an event that is yet to be published. `Bus.send` publishes it.

    Code that makes decisions returns drafts, so that it needs no connection.

    With `expect`, the broker stores the event only if the given event still holds the condition
    open, or, for "absent", only if the condition is not open. `time` defaults to the moment of
    publishing.
    """

    space: str
    name: str
    severity: Severity | str = Severity.INFO
    node: str | None = None
    job: str | None = None
    attempt: str | None = None
    ranks: Sequence[int] = ()
    owner: str | None = None
    condition: str | None = None
    closes: bool = False
    cause: str | None = None
    payload: Mapping[str, Any] = field(default_factory=dict)
    expect: Expectation = None
    time: datetime | None = None

    def __init__(
        self,
        space: str,
        name: str,
        severity: Severity | str = Severity.INFO,
        node: str | None = None,
        job: str | None = None,
        attempt: str | None = None,
        ranks: Sequence[int] = (),
        owner: str | None = None,
        condition: str | None = None,
        closes: bool = False,
        cause: str | None = None,
        payload: Mapping[str, Any] = _NO_PAYLOAD,
        expect: Expectation = None,
        time: datetime | None = None,
    ) -> None:
        # A frozen dataclass's own __init__ makes a call for each field, and is three times slower.
        fields = {
            "space": space, "name": name, "severity": severity, "node": node, "job": job,
            "attempt": attempt, "ranks": ranks, "owner": owner, "condition": condition,
            "closes": closes, "cause": cause, "payload": {} if payload is _NO_PAYLOAD else payload,
            "expect": expect, "time": time,
        }  # fmt: skip
        object.__setattr__(self, "__dict__", fields)

    @property
    def key(self) -> ConditionKey | None:
        """The condition that this draft will open, replace or close."""
        if self.condition is None:
            return None
        return ConditionKey(self.space.lower(), self.node, self.condition)


def expected_seq(expect: Expectation) -> int | None:
    """Convert an expectation to its form on the wire: a seq, or 0 for "absent"."""
    if expect is None:
        return None
    if isinstance(expect, Event):
        return expect.seq
    if expect != "absent":
        raise InvalidInput(f'expect must be an event, "absent" or None, not {expect!r}')
    return 0


def draft_of(event: Event) -> Draft:
    """Make a draft that publishes the same event again, with its original time."""
    return Draft(
        event.space,
        event.name,
        event.severity,
        node=event.node,
        job=event.job,
        attempt=event.attempt,
        ranks=event.ranks,
        owner=event.owner,
        condition=event.condition,
        closes=event.closes,
        cause=event.cause,
        payload=event.payload,
        time=event.time,
    )

"""Every error that ftbus raises, under one root.

BusError
├── Rejected             the bus stored nothing
│   ├── InvalidInput     mend the event, filter, file or flag
│   ├── NotPermitted     this role or user may not do that
│   ├── Conflict         the condition is not as the publisher expected
│   ├── LeaseLost        another holder may be acting
│   └── StoreFull        try again once the broker's disk has room
├── Unreachable          no broker answered, and nothing was sent
├── OutcomeUnknown       sent, but no receipt came in time
├── BatchFailed          not every event of a batch is known to be stored
└── EventsMissed         a subscription has a gap
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pydantic import ValidationError

    from ftbus.events.event import Event


class BusError(Exception):
    """The root of ftbus's errors. Its text is written for the user."""


class Rejected(BusError):
    """The bus stored nothing."""

    code = "rejected"


class InvalidInput(Rejected, ValueError):
    """An event, filter, file or setting is malformed or over a limit."""

    code = "invalid"


class NotPermitted(Rejected):
    """The client's key, role or user does not allow this."""

    code = "forbidden"


class Conflict(Rejected):
    """The condition is not in the state that the publisher expected. Look again."""

    code = "conflict"


class LeaseLost(Rejected):
    """The lease ran out or passed to another holder. Stop acting."""

    code = "fenced"


class StoreFull(Rejected):
    """The broker's disk is full. It takes events again as soon as there is room."""

    code = "full"


class Unreachable(BusError):
    """No broker answered in time. Nothing was sent."""


class OutcomeUnknown(BusError):
    """The event was sent, but no receipt came in time. It may yet be stored, at most once."""


class BatchFailed(BusError):
    """Some events of a batch failed. The others are stored, so do not send the whole batch again.

    `outcomes` has, for each draft in turn, its stored event or the error that `send` would raise.
    """

    def __init__(self, reason: str, outcomes: "Sequence[Event | BusError]" = ()) -> None:
        super().__init__(reason)
        self.outcomes = outcomes


class EventsMissed(BusError):
    """Retention, a restore or a wipe took events that this subscription had not read.

    The subscription stays usable: iterate again to go on after the gap.
    """


_BY_CODE = {kind.code: kind for kind in Rejected.__subclasses__()}


def rejection(code: str, reason: str) -> Rejected:
    """Rebuild a refusal that came over the wire. A newer broker may send codes unknown here."""
    return _BY_CODE.get(code, Rejected)(reason)


class FieldError(NamedTuple):
    """Says which field pydantic refused, why, and what was given. It prints as `place: reason`."""

    place: str
    """The field's path, such as `need.each.chips`. It is empty if the whole value is at fault."""
    reason: str
    given: object

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}" if self.place else self.reason


def first_field_error(error: "ValidationError") -> FieldError:
    """Return the first error of a failed validation, since a message has room for only one."""
    first = error.errors()[0]
    return FieldError(".".join(map(str, first["loc"])), first["msg"], first["input"])


def first_cause(error: BaseException) -> BaseException:
    """Return the first real error inside an exception group, however deeply groups are nested."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error

"""This module defines `Kind`, and the spaces and roles that built-in events use."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from ftbus.events.event import Draft, Event, Expectation, Role, Severity
from ftbus.events.models import BaseModel, ConfigDict, ValidationError
from ftbus.events.raw import RawEvent

NPU_SPACE = "ftb.npu.ascend"
NODE_SPACE = "ftb.node.ftbus"
MPI_SPACE = "ftb.mpi.ftbus"
SCHEDULER_SPACE = "ftb.rm_js.ftbus"
RESET_SPACE = "ftb.reset.ftbus"
BUS_SPACE = "ftb.bus.ftbus"
# Controllers act on the events of these spaces, so local programs and publishers are kept out.
RESERVED_SPACES = frozenset({NPU_SPACE, NODE_SPACE, SCHEDULER_SPACE, RESET_SPACE, BUS_SPACE})

# Who may publish an event. An operator may publish any but an order, which needs a controller.
AGENTS = frozenset({Role.AGENT, Role.OPERATOR})
CONTROLLERS = frozenset({Role.CONTROLLER, Role.OPERATOR})
DAEMONS = AGENTS | CONTROLLERS
OPERATORS = frozenset({Role.OPERATOR})
ORDER = frozenset({Role.CONTROLLER})
ANYONE = DAEMONS | {Role.LOCAL, Role.PUBLISHER}


class Payload(BaseModel):
    """A subclass is the typed form of a built-in event's payload, or of a part of one.

    Unknown fields are ignored, so that an old reader accepts a newer publisher's events.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)


class Note(Payload):
    """This is the payload of an event that has nothing to say but its reason."""

    reason: str = ""


P = TypeVar("P", bound=Payload)


@dataclass(frozen=True, slots=True)
class Kind(Generic[P]):
    """A kind describes one built-in event, and makes and reads events of that name.

    `roles` may publish it, `severity` is its usual one, and `summary` is its line in the manual.
    """

    space: str
    name: str
    severity: Severity
    payload: type[P]
    roles: frozenset[Role]
    summary: str
    # Whether `roles` applies to this name in other spaces too. It must be False for a name that is
    # added after the first release, since a site may already use that name in a space of its own.
    guarded_everywhere: bool = True

    def matches(self, event: Event | RawEvent) -> bool:
        return event.name.upper() == self.name and event.space.lower() == self.space

    def read(self, event: Event) -> P | None:
        """Return the payload, or None if the event is of another kind or is malformed."""
        if not self.matches(event):
            return None
        try:
            return self.payload.model_validate(event.payload)
        except ValidationError:
            return None

    def draft(
        self,
        payload: P,
        *,
        severity: Severity | None = None,
        node: str | None = None,
        job: str | None = None,
        attempt: str | None = None,
        ranks: Sequence[int] = (),
        owner: str | None = None,
        condition: str | None = None,
        closes: bool = False,
        cause: str | None = None,
        expect: Expectation = None,
        time: datetime | None = None,
    ) -> Draft:
        """Draft an event of this kind, for `Bus.send`. The keywords are the fields of `Draft`."""
        return Draft(
            self.space,
            self.name,
            severity or self.severity,
            node=node,
            job=job,
            attempt=attempt,
            ranks=tuple(ranks),
            owner=owner,
            condition=condition,
            closes=closes,
            cause=cause,
            payload=payload.model_dump(mode="json", exclude_none=True),
            expect=expect,
            time=time,
        )

    def closing(self, opened: Event, payload: P, *, cause: str | None = None) -> Draft:
        """Draft an event that closes the condition which `opened` holds open.

        The broker refuses it if that condition has been replaced or closed in the meantime.
        """
        return self.draft(
            payload,
            node=opened.node,
            job=opened.job,
            attempt=opened.attempt,
            ranks=opened.ranks,
            owner=opened.owner,
            condition=opened.condition,
            closes=True,
            cause=cause or opened.id,
            expect=opened,
        )

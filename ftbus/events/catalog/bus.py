"""These events are what the bus says about itself, and what it asks of people."""

from ftbus.events.catalog.kind import (
    ANYONE,
    BUS_SPACE,
    CONTROLLERS,
    DAEMONS,
    OPERATORS,
    Kind,
    Note,
    Payload,
)
from ftbus.events.event import Role, Severity
from ftbus.events.models import Field

_BROKER = frozenset({Role.BROKER})

# The names of conditions.
OPERATOR_PAUSE = "pause/operator"
BREAKER_PAUSE = "pause/breaker"
# Followed by a pid, this names the page for a process that survives SIGKILL. Its chips are held.
UNKILLABLE_PREFIX = "unkillable/"


class Silence(Payload):
    """This says for how long the broker had not heard from an agent when it declared it lost."""

    silent_s: float


class Loss(Payload):
    """This counts the events that a publisher dropped because its queue was full."""

    dropped: dict[str, int] = Field(default_factory=dict)  # by severity


class Pause(Payload):
    """This says why automatic action is paused, by an operator or by the circuit breaker."""

    reason: str = ""
    nodes: tuple[str, ...] = ()  # the first few of the nodes whose faults tripped the breaker


class PagedFault(Payload):
    """This describes one fault that a page is about, with what a warranty claim needs."""

    code: str
    meaning: str = ""
    device: int | None = None
    die_id: str | None = None
    component: str | None = None  # of a fault that is not a chip's code


class Page(Payload):
    """A page tells an operator what automation cannot mend, and what to do about it."""

    reason: str
    remedy: str = ""  # what to check, and the command to run afterwards
    devices: tuple[int, ...] = ()
    # What was known when the page opened. Each is absent where there is nothing to say.
    faults: tuple[PagedFault, ...] | None = None
    jobs: tuple[str, ...] | None = None  # that were hit, or are still there
    tried: tuple[str, ...] | None = None  # the remedies so far, oldest first, in words


class KeyChange(Payload):
    """This says which key an operator has admitted or revoked."""

    name: str
    role: str
    public_key: str  # tells a holder's two keys apart
    by: str


class Deletion(Payload):
    """This says which durable subscriber an operator has deleted."""

    name: str
    scope: str
    by: str


class ReloadRefusal(Payload):
    """This says which of its files a daemon has refused to reload, and why."""

    what: str  # such as "policy"
    reason: str


CLIENT_LOST = Kind(
    BUS_SPACE, "CLIENT_LOST", Severity.ERROR, Silence, _BROKER,
    "A node's agent has been silent for a full time-out. Condition `lost`.",
)  # fmt: skip
CLIENT_BACK = Kind(
    BUS_SPACE, "CLIENT_BACK", Severity.INFO, Note, _BROKER,
    "Closes `CLIENT_LOST`.",
)  # fmt: skip
EVENTS_DROPPED = Kind(
    BUS_SPACE, "EVENTS_DROPPED", Severity.WARNING, Loss, ANYONE,
    "A publisher's bounded queue overflowed, and it gave up its least severe events.",
)  # fmt: skip
AUTOMATION_PAUSED = Kind(
    BUS_SPACE, "AUTOMATION_PAUSED", Severity.WARNING, Pause, CONTROLLERS,
    "Stops resets, evacuations and isolation. Conditions `pause/operator` and `pause/breaker`.",
)  # fmt: skip
AUTOMATION_RESUMED = Kind(
    BUS_SPACE, "AUTOMATION_RESUMED", Severity.INFO, Note, CONTROLLERS,
    "Closes `AUTOMATION_PAUSED` and `PAUSE_PLANNED`.",
)  # fmt: skip
PAUSE_PLANNED = Kind(
    BUS_SPACE, "PAUSE_PLANNED", Severity.INFO, Pause, CONTROLLERS,
    "The breaker would trip with `--act`. It is only a report.",
)  # fmt: skip
BREAKER_REARMED = Kind(
    BUS_SPACE, "BREAKER_REARMED", Severity.INFO, Note, OPERATORS,
    "An operator has seen the faults so far: the breaker counts only later ones. Condition "
    "`breaker/rearmed`.",
)  # fmt: skip
OPERATOR_NEEDED = Kind(
    BUS_SPACE, "OPERATOR_NEEDED", Severity.ERROR, Page, DAEMONS,
    "Pages an operator. There is one condition for each incident that automation cannot mend.",
)  # fmt: skip
INCIDENT_CLOSED = Kind(
    BUS_SPACE, "INCIDENT_CLOSED", Severity.INFO, Note, DAEMONS,
    "Closes `OPERATOR_NEEDED`.",
)  # fmt: skip
NODE_FORGOTTEN = Kind(
    BUS_SPACE, "NODE_FORGOTTEN", Severity.INFO, Note, OPERATORS,
    "An operator forgot the node. Closes each of its conditions, in that condition's own space.",
)  # fmt: skip
KEY_CREATED = Kind(
    BUS_SPACE, "KEY_CREATED", Severity.INFO, KeyChange, _BROKER,
    "An operator has admitted a key, or a second one for a rotation.",
    guarded_everywhere=False,
)  # fmt: skip
KEY_REVOKED = Kind(
    BUS_SPACE, "KEY_REVOKED", Severity.WARNING, KeyChange, _BROKER,
    "An operator has revoked a key, or the older one at the end of a rotation.",
    guarded_everywhere=False,
)  # fmt: skip
SUBSCRIBER_DELETED = Kind(
    BUS_SPACE, "SUBSCRIBER_DELETED", Severity.INFO, Deletion, _BROKER,
    "An operator has deleted a durable subscriber, other than a local user's.",
    guarded_everywhere=False,
)  # fmt: skip
RELOAD_REFUSED = Kind(
    BUS_SPACE, "RELOAD_REFUSED", Severity.ERROR, ReloadRefusal, DAEMONS,
    "An agent keeps its old policy or health file, because the new one is bad. It would not start "
    "with that file. Condition `reload/...`.",
    guarded_everywhere=False,
)  # fmt: skip
RELOAD_ACCEPTED = Kind(
    BUS_SPACE, "RELOAD_ACCEPTED", Severity.INFO, Note, DAEMONS,
    "Closes `RELOAD_REFUSED`.",
    guarded_everywhere=False,
)  # fmt: skip
CONDITION_DISPLACED = Kind(
    BUS_SPACE, "CONDITION_DISPLACED", Severity.INFO, Note, _BROKER,
    "Closes an ordinary local user's condition in a site's space, because root or a key is opening "
    "one of the same name. It is published in that space.",
    guarded_everywhere=False,
)  # fmt: skip

"""Records: all that can change a broker's state. Time and chance enter only inside them."""

from dataclasses import dataclass

from msgspec import Struct

from ftbus.access import Principal
from ftbus.broker.state import Retention
from ftbus.events.raw import RawEvent
from ftbus.wire.credentials import Key


@dataclass(frozen=True, slots=True)
class Begin:
    """Gives a blank or restored log its id, and a blank one its CURVE key. The first one wins."""

    log: str
    public_key: str
    secret_key: str


@dataclass(frozen=True, slots=True)
class Configure:
    retention: Retention


class Offer(Struct, gc=False):
    """An event that passed the checks that need no state."""

    event: RawEvent
    expect: int | None = None  # the seq that must hold its condition open; 0 for none
    lease: tuple[str, int] | None = None  # a name and its fencing number


@dataclass(frozen=True, slots=True)
class Refusal:
    """Stands in for an event that failed them, since its number is spent all the same."""

    code: str
    reason: str


@dataclass(slots=True)
class Publish:
    producer: str
    author: Principal
    number: int  # of the first item
    floor: int  # the producer has its receipts for all numbers below this
    items: list[Offer | Refusal]


@dataclass(frozen=True, slots=True)
class ClaimCursor:
    """Makes `holder` the one copy that reads for a durable subscriber, if no other does."""

    scope: str
    name: str
    filter: str
    start: int  # where a new cursor begins
    broker: str
    holder: str


@dataclass(frozen=True, slots=True)
class MoveCursor:
    scope: str
    name: str
    seq: int


@dataclass(frozen=True, slots=True)
class ReleaseCursor:
    scope: str
    name: str
    broker: str
    holder: str


@dataclass(frozen=True, slots=True)
class TakeLease:
    """Takes a free lease, or with `fence` renews the one that `holder` has."""

    scope: str
    name: str
    holder: str
    ttl_s: float
    fence: int | None = None


@dataclass(frozen=True, slots=True)
class ReleaseLease:
    scope: str
    name: str
    fence: int


@dataclass(frozen=True, slots=True)
class AgentHeard:
    node: str
    broker: str
    instance: str = ""


@dataclass(frozen=True, slots=True)
class AgentSilent:
    node: str
    broker: str
    silent_s: float


@dataclass(frozen=True, slots=True)
class BrokerGone:
    """A broker's sessions are gone. `heir` now listens for its agents, and counts afresh."""

    broker: str
    heir: str


@dataclass(frozen=True, slots=True)
class AddKeys:
    keys: tuple[Key, ...]


@dataclass(frozen=True, slots=True)
class RevokeKeys:
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Trim:
    """Forgets the events up to `seq`."""

    seq: int


# Changes nothing. Its outcome says that all before it in the log has been applied.
BARRIER = Trim(0)

Record = (
    Begin
    | Configure
    | Publish
    | ClaimCursor
    | MoveCursor
    | ReleaseCursor
    | TakeLease
    | ReleaseLease
    | AgentHeard
    | AgentSilent
    | BrokerGone
    | AddKeys
    | RevokeKeys
    | Trim
)


@dataclass(slots=True)
class Entry:
    """A record in the log. `ticket` lets the broker that proposed it answer its client."""

    record: Record
    at: float
    broker: str
    ticket: int | None = None

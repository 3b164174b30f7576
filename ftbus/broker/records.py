"""Records are the commands of the state machine: nothing else changes a broker's state.

The time and anything random enter only inside them, so every broker that applies them agrees.
A cluster stores them under their class and field names, which are therefore fixed.
"""

from msgspec import Struct

from ftbus.access import Principal
from ftbus.broker.state import Retention
from ftbus.events.raw import RawEvent
from ftbus.wire.credentials import Key


class Begin(Struct, frozen=True):
    """Gives a blank or restored log its id, and a blank one its CURVE key. The first one wins."""

    log: str
    public_key: str
    secret_key: str


class Configure(Struct, frozen=True):
    """Sets how much history is kept."""

    retention: Retention


class CheckedEvent(Struct, gc=False):
    """An event of a batch that has passed the checks that need no state."""

    event: RawEvent
    expect: int | None = None  # the seq that must hold its condition open; 0 for none
    lease: tuple[str, int] | None = None  # a name and its fencing number


class RefusedEvent(Struct, frozen=True):
    """Stands in for an event that failed those checks, since its number is spent all the same."""

    code: str
    reason: str


class Publish(Struct):
    """Appends a producer's batch of events, except those that it has sent before."""

    producer: str
    author: Principal
    number: int  # of the first item
    floor: int  # the producer has its receipts for all numbers below this
    items: list[CheckedEvent | RefusedEvent]


class _ScopedRecord(Struct, frozen=True):
    """A record about a cursor or a lease, whose name counts only within a principal's scope."""

    scope: str
    name: str

    @property
    def key(self) -> tuple[str, str]:
        return self.scope, self.name


class ClaimCursor(_ScopedRecord, frozen=True):
    """Makes `holder` the one copy that reads for a durable subscriber, if no other does."""

    filter: str
    start: int  # where a new cursor begins
    broker: str
    holder: str  # the text of a `CursorHolder`


class MoveCursor(_ScopedRecord, frozen=True):
    """Notes that a durable subscriber has dealt with all events up to `seq`."""

    seq: int


class ReleaseCursor(_ScopedRecord, frozen=True):
    """Frees a cursor for a standby, if `holder` still has it."""

    broker: str
    holder: str


class DeleteCursor(_ScopedRecord, frozen=True):
    """Forgets a durable subscriber, unless a copy is reading. It needs the stream's format 2."""

    by: str


class TakeLease(_ScopedRecord, frozen=True):
    """Takes a free lease, or with `fence` renews the one that `holder` has."""

    holder: str
    ttl_s: float
    fence: int | None = None


class ReleaseLease(_ScopedRecord, frozen=True):
    """Ends a lease early, if `fence` is still its fencing number."""

    fence: int


class AgentHeard(Struct, frozen=True):
    """Notes which broker a node's agent is connected to, and ends the node's CLIENT_LOST."""

    node: str
    broker: str
    instance: str = ""


class AgentSilent(Struct, frozen=True):
    """Opens CLIENT_LOST for a node, unless its agent has moved to another broker."""

    node: str
    broker: str
    silent_s: float


class BrokerGone(Struct, frozen=True):
    """Frees the cursors of a broker whose sessions have ended. `heir` now waits for its agents."""

    broker: str
    heir: str


class AddKeys(Struct, frozen=True):
    keys: tuple[Key, ...]


class RevokeKeys(Struct, frozen=True):
    names: tuple[str, ...]


class GrowQuotas(Struct, frozen=True):
    """From here on, a local user's quota of conditions grows with its nodes. It needs format 2.

    A broker proposes it only while a user is near or past the fixed quota, which older ones apply.
    """


class Trim(Struct, frozen=True):
    """Forgets the events up to `seq`."""

    seq: int


# This record changes nothing. Its outcome shows that all before it in the log has been applied.
BARRIER = Trim(0)

_CursorRecord = ClaimCursor | MoveCursor | ReleaseCursor | DeleteCursor
_PresenceRecord = AgentHeard | AgentSilent | BrokerGone
_RequestRecord = Publish | TakeLease | ReleaseLease | AddKeys | RevokeKeys
_SettingRecord = Begin | Configure | GrowQuotas
Record = _SettingRecord | Trim | _RequestRecord | _CursorRecord | _PresenceRecord


class LogEntry(Struct):
    """A record in the log. `ticket` lets the broker that proposed it answer its client."""

    record: Record
    at: float
    broker: str
    ticket: int | None = None

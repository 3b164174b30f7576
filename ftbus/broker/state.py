"""The broker's state, which is all that it knows apart from the past events.

Only the state machine changes it. Each table notes which of its rows have changed, so that the
store writes only those. The rows are saved under their field names, which are therefore fixed.
"""

from collections import Counter, UserDict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, Self, TypeVar

from msgspec import Struct, field

from ftbus.events.event import ConditionKey
from ftbus.events.filters import Filter
from ftbus.events.raw import RawEvent
from ftbus.wire.credentials import Key
from ftbus.wire.messages import Receipt

K = TypeVar("K")
V = TypeVar("V")

# While one of these is open, its job belongs to its owner.
_OWNERSHIP_EVENTS = frozenset({"RANK_BOUND", "JOB_SUBMITTED", "JOB_STARTED", "CHIPS_ALLOCATED"})


class StoredEvent(Struct, frozen=True, gc=False):
    """An event of the log, with its bytes, so that it is encoded once for all its readers."""

    event: RawEvent
    data: bytes


class StoredCondition(Struct, frozen=True):
    """An open condition: the latest event about it, and who may change it."""

    stored: StoredEvent
    opener: str  # the scope of the principal that opened it


class Retention(Struct, frozen=True):
    """How much history is kept. Events beyond either limit are trimmed, the oldest first."""

    age_s: float = 30 * 86400
    size_bytes: int = 10 * 2**30


class Header(Struct):
    """The facts about the log as a whole."""

    log: str = ""  # its id; empty until the log begins, and in a backup
    public_key: str = ""  # the bus's own CURVE key
    secret_key: str = ""
    began_after: int = 0  # the events up to here came from an earlier log
    head: int = 0  # the seq of the last event
    trimmed: int = 0  # the events up to here have been deleted
    clock: float = 0.0  # the latest time of any entry
    last_fence: int = 0  # the highest fencing number that any lease was given
    retention_age_s: float = Retention().age_s
    retention_bytes: int = Retention().size_bytes
    # In a cluster: the last message of the stream that was applied, and its checksum.
    position: int = 0
    checksum: int = 0
    restored_at: float | None = None  # when the log began, if it began with an earlier log's state
    quotas_grow: bool = False  # see `records.GrowQuotas`


class Producer(Struct):
    """How far one run of a publisher has got, so that an event that it resends is stored once."""

    next: int  # the number of the only event that is taken next
    used: float
    receipts: list[Receipt] = field(default_factory=list)  # kept to answer a resend


class Cursor(Struct, frozen=True):
    """A durable subscriber's place in the log, and which of its copies is reading, if any."""

    seq: int
    filter: str
    used: float
    broker: str | None = None
    holder: str | None = None  # the text of a `CursorHolder`
    log_changed: bool = False  # its reader has yet to be told of a restore


class CursorHolder(NamedTuple):
    """The subscription that holds a cursor. It is stored as the text `instance/stream_id`."""

    instance: str
    stream_id: int

    def __str__(self) -> str:
        return f"{self.instance}/{self.stream_id}"

    @classmethod
    def parse(cls, text: str) -> Self:
        instance, stream_id = text.rsplit("/", 1)
        return cls(instance, int(stream_id))


class HeldLease(Struct, frozen=True):
    """A lease that was granted. It stays in the table for a while after it `expires`."""

    holder: str
    fence: int
    expires: float


class AgentLocation(Struct, frozen=True):
    """Says which broker is listening for a node's agent, and so may report it lost."""

    broker: str


class ClusterMember(Struct, frozen=True):
    """A broker of a cluster, from when it joins until it stops or is taken for dead."""

    next: int  # the number of its next batch; any other is ignored
    left: int | None = None  # the stream's position when its term ended


class Table(UserDict[K, V]):
    """A map that remembers which keys have changed since it was last saved."""

    def __init__(self) -> None:
        super().__init__()
        self.changed: dict[K, None] = {}
        self.get = self.data.get  # type: ignore[method-assign]  # far quicker than UserDict's

    def __setitem__(self, key: K, value: V) -> None:
        self.data[key] = value
        self.changed[key] = None

    def __delitem__(self, key: K) -> None:
        del self.data[key]
        self.changed[key] = None


class ConditionTable(Table[ConditionKey, StoredCondition]):
    """The open conditions, with indexes that spare a large fleet from scanning them."""

    def __init__(self) -> None:
        super().__init__()
        self._indexes: dict[str, dict[str, set[ConditionKey]]] = {"job": {}, "node": {}, "name": {}}
        # For each job, how many open conditions name each (from a scheduler?, owner).
        self._claims: dict[str, Counter[tuple[bool, str]]] = {}
        self.opened_by: Counter[str] = Counter()  # these two are by scope, for its quotas
        self.bytes_of: Counter[str] = Counter()
        self._nodes_of: dict[str, Counter[str | None]] = {}  # a local user's conditions, by node

    def __setitem__(self, key: ConditionKey, condition: StoredCondition) -> None:
        if key in self.data:
            del self[key]
        super().__setitem__(key, condition)
        self._update_indexes(key, condition, +1)

    def __delitem__(self, key: ConditionKey) -> None:
        self._update_indexes(key, self[key], -1)
        super().__delitem__(key)

    def _update_indexes(self, key: ConditionKey, condition: StoredCondition, step: int) -> None:
        """Count a condition in with a `step` of +1, or out with -1."""
        event = condition.stored.event
        self.opened_by[condition.opener] += step
        self.bytes_of[condition.opener] += step * len(condition.stored.data)
        if condition.opener.startswith("local:"):
            nodes = self._nodes_of.setdefault(condition.opener, Counter())
            nodes[event.node] += step
            if not nodes[event.node]:
                del nodes[event.node]
        for name, index in self._indexes.items():
            if (value := getattr(event, name)) is not None:
                keys = index.setdefault(value.lower(), set())
                keys ^= {key}
                if not keys:
                    del index[value.lower()]
        if event.job and event.owner and event.name.upper() in _OWNERSHIP_EVENTS:
            claims = self._claims.setdefault(event.job, Counter())
            claims += Counter({(event.role != "local", event.owner): step})
            if not claims:
                del self._claims[event.job]

    def count_nodes(self, scope: str) -> int:
        """Count the nodes on which a local user has a condition open."""
        return len(self._nodes_of.get(scope, ()))

    def owner_of(self, job: str) -> str | None:
        """Return the user whose job this is. A scheduler's claim outranks that of a rank."""
        claims = self._claims.get(job)
        return max(claims)[1] if claims else None

    def may_infer(self, job: str, owner: str) -> bool:
        """Whether no rank of the job is bound, and no scheduler has it for another user."""
        return self._claims.get(job, {}).keys() <= {(True, owner)}

    def matching(self, wanted: Filter) -> list[tuple[ConditionKey, StoredEvent]]:
        """Return the open conditions that match, with their events, in the order of the log."""
        # Use the index with the fewest candidates: a job may have a binding for each of its ranks.
        candidates = [
            [self._indexes[name].get(value, ()) for value in values]
            for name, values in wanted.texts
            if name in self._indexes
        ]
        keys: Iterable[ConditionKey] = self.data
        if candidates:
            keys = chain.from_iterable(min(candidates, key=lambda sets: sum(map(len, sets))))
        found = [(key, self.data[key].stored) for key in keys]
        if wanted != Filter():
            found = [each for each in found if wanted.matches(each[1].event)]
        return sorted(found, key=lambda each: each[1].event.seq)


class State(Struct):
    """The header and all tables. The store saves every field that is a `Table`."""

    header: Header = field(default_factory=Header)
    conditions: ConditionTable = field(default_factory=ConditionTable)
    producers: Table[str, Producer] = field(default_factory=Table)
    cursors: Table[tuple[str, str], Cursor] = field(default_factory=Table)  # by scope and name
    leases: Table[tuple[str, str], HeldLease] = field(default_factory=Table)  # by scope and name
    agents: Table[str, AgentLocation] = field(default_factory=Table)  # by node, unless it is lost
    keys: Table[str, Key] = field(default_factory=Table)  # by public key
    members: Table[str, ClusterMember] = field(default_factory=Table)

    def valid_keys(self) -> dict[str, Key]:
        """Return the keys that have not been revoked, by name."""
        return {key.name: key for key in self.keys.values() if not key.revoked}

    def valid_key(self, public_key: str | None) -> Key | None:
        key = self.keys.get(public_key or "")
        return None if key is None or key.revoked else key

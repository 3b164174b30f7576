"""The broker's state: all that it knows but the past events. It notes what must be saved."""

from collections import Counter
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from msgspec import Struct

from ftbus.events.event import ConditionKey
from ftbus.events.filters import Filter
from ftbus.events.raw import RawEvent
from ftbus.wire.credentials import Key
from ftbus.wire.messages import Receipt

K = TypeVar("K")
V = TypeVar("V")

# While one of these is open, its job belongs to its owner.
_CLAIMING = frozenset({"RANK_BOUND", "JOB_SUBMITTED", "JOB_STARTED", "CHIPS_ALLOCATED"})


class StoredEvent(Struct, frozen=True, gc=False):
    event: RawEvent
    data: bytes


@dataclass(frozen=True, slots=True)
class Condition:
    stored: StoredEvent
    opener: str  # a principal's scope


@dataclass(frozen=True, slots=True)
class Retention:
    age_s: float = 30 * 86400
    size_bytes: int = 10 * 2**30


@dataclass(slots=True)
class Header:
    log: str = ""  # empty until the log begins, and in a backup
    public_key: str = ""
    secret_key: str = ""
    began_after: int = 0  # the events up to here came from an earlier log
    head: int = 0
    trimmed: int = 0
    clock: float = 0.0
    last_fence: int = 0
    retention_age_s: float = Retention().age_s
    retention_bytes: int = Retention().size_bytes
    # In a cluster: the last message of the stream that was applied, and its checksum.
    position: int = 0
    checksum: int = 0


@dataclass(slots=True)
class Producer:
    next: int
    used: float
    receipts: list[Receipt] = field(default_factory=list)  # kept to answer a resend


@dataclass(frozen=True, slots=True)
class Cursor:
    seq: int
    filter: str
    used: float
    broker: str | None = None
    holder: str | None = None
    log_changed: bool = False  # its reader has yet to be told of a restore


@dataclass(frozen=True, slots=True)
class Lease:
    holder: str
    fence: int
    expires: float


@dataclass(frozen=True, slots=True)
class Agent:
    broker: str  # the one that listens for it


@dataclass(frozen=True, slots=True)
class ClusterMember:
    """A broker of a cluster, for one term of service."""

    next: int  # the number of the only batch of its that may be applied now
    left: int | None = None  # the stream's position when its term ended


class Table(MutableMapping[K, V], Generic[K, V]):
    """A map that remembers which keys changed since it was last saved."""

    def __init__(self) -> None:
        self._rows: dict[K, V] = {}
        self.changed: dict[K, None] = {}
        self.get = self._rows.get  # type: ignore[method-assign]

    def __getitem__(self, key: K) -> V:
        return self._rows[key]

    def __setitem__(self, key: K, value: V) -> None:
        self._rows[key] = value
        self.changed[key] = None

    def __delitem__(self, key: K) -> None:
        del self._rows[key]
        self.changed[key] = None

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[K]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


class Conditions(Table[ConditionKey, Condition]):
    """The open conditions, with indexes that spare a large fleet from scanning them."""

    def __init__(self) -> None:
        super().__init__()
        self._indexes: dict[str, dict[str, set[ConditionKey]]] = {"job": {}, "node": {}}
        self._claims: dict[str, Counter[tuple[bool, str]]] = {}
        self.opened_by: Counter[str] = Counter()
        self.bytes_of: Counter[str] = Counter()

    def __setitem__(self, key: ConditionKey, condition: Condition) -> None:
        if key in self._rows:
            del self[key]
        super().__setitem__(key, condition)
        self._count(key, condition, +1)

    def __delitem__(self, key: ConditionKey) -> None:
        self._count(key, self[key], -1)
        super().__delitem__(key)

    def _count(self, key: ConditionKey, condition: Condition, step: int) -> None:
        event = condition.stored.event
        self.opened_by[condition.opener] += step
        self.bytes_of[condition.opener] += step * len(condition.stored.data)
        for name, index in self._indexes.items():
            if (value := getattr(event, name)) is not None:
                keys = index.setdefault(value.lower(), set())
                keys ^= {key}
                if not keys:
                    del index[value.lower()]
        if event.job and event.owner and event.name.upper() in _CLAIMING:
            claims = self._claims.setdefault(event.job, Counter())
            claims += Counter({(event.role != "local", event.owner): step})
            if not claims:
                del self._claims[event.job]

    def owner_of(self, job: str) -> str | None:
        """Whose job it is. A scheduler's word outranks that of a rank."""
        claims = self._claims.get(job)
        return max(claims)[1] if claims else None

    def matching(self, wanted: Filter) -> list[StoredEvent]:
        """In the order of the log."""
        keys: Iterable[ConditionKey] = self
        for name, values in wanted.texts:
            if name in self._indexes:
                keys = [key for value in values for key in self._indexes[name].get(value, ())]
                break
        found = (self._rows[key].stored for key in keys)
        return sorted(
            (each for each in found if wanted.matches(each.event)), key=lambda each: each.event.seq
        )


@dataclass(slots=True)
class State:
    header: Header = field(default_factory=Header)
    conditions: Conditions = field(default_factory=Conditions)
    producers: Table[str, Producer] = field(default_factory=Table)
    cursors: Table[tuple[str, str], Cursor] = field(default_factory=Table)  # by scope and name
    leases: Table[tuple[str, str], Lease] = field(default_factory=Table)  # by scope and name
    agents: Table[str, Agent] = field(default_factory=Table)  # by node; not those that are lost
    keys: Table[str, Key] = field(default_factory=Table)  # by public key
    members: Table[str, ClusterMember] = field(default_factory=Table)

    def valid_keys(self) -> dict[str, Key]:
        """Return the keys that have not been revoked, by name."""
        return {key.name: key for key in self.keys.values() if not key.revoked}

    def admitted(self, public_key: str | None) -> Key | None:
        key = self.keys.get(public_key or "")
        return None if key is None or key.revoked else key

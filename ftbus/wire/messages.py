"""Every message of the protocol and of the node socket: see docs/reference/protocol.md.

A message travels as a msgpack map, with its type under the key `t`. It arrives in an `Envelope`,
whose fields are checked only when its receiver reads it. So a malformed message fails alone,
and an agent can relay types and fields that are newer than itself.

The definitions fix the bytes. Fields are sent in the order given here, followed by a base class's
`id` or `via`. A field that has its default is left out, unless that default is `_NIL`.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from ftbus.errors import InvalidInput, Rejected, rejection
from ftbus.launches import LaunchId
from ftbus.wire.credentials import Key

PROTOCOL = 1

S = TypeVar("S", bound=Struct)

# A client's numbers are bounded, so that sums of them still fit in the store's 64 bits.
NUMBER_LIMIT = 2**62
Number = Annotated[int, Meta(ge=0, lt=NUMBER_LIMIT)]
Seconds = Annotated[float, Meta(ge=0, lt=NUMBER_LIMIT)]
DeviceIds = Annotated[Sequence[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(max_length=256)]
# The default of an optional field that is sent as nil, rather than left out.
_NIL: Any = field(default_factory=lambda: None)
_REASON_CHARS = 1000


class Message(Struct, tag_field="t", omit_defaults=True, gc=False):
    """The base of all messages."""


class Routed(Message, kw_only=True):
    """A message that can travel on a channel of an agent's connection, which `via` numbers."""

    via: int | None = None


class BaseRequest(Message, kw_only=True):
    """A message that is answered by a reply, or by an `ErrorReply`, with the same `id`."""

    id: Number | None = None  # the connection sets it when it sends the request

    def required_id(self) -> int:
        if self.id is None:
            raise InvalidInput("the field 'id' is missing")
        return self.id


class Envelope(Struct, gc=False):
    """A message whose fields have not been checked, with what is needed to route it."""

    tag: str
    kind: type[Message] | None  # None for a reply, and for a type that this version does not know
    id: Any
    via: Any
    fields: dict[str, Any]  # all but `via`

    @classmethod
    def of(cls, fields: Any) -> Self:
        if type(fields) is not dict or type(tag := fields.get("t")) is not str:
            raise InvalidInput("a message is a map with a type, 't'")
        return cls(tag, _TYPES.get(tag), fields.get("id"), fields.pop("via", None), fields)

    @classmethod
    def wrap(cls, message: Message) -> Self:
        """Treat one of our own messages, which must hold no bin, as if a peer had sent it."""
        return cls.of(msgspec.to_builtins(message))

    def read(self, kind: type[S]) -> S:
        return read(self.fields, kind)

    def forward(self, channel: int) -> Self:
        """Address a local program's message to its channel. It may not choose its own user."""
        self.fields.pop("as", None)
        self.via = channel
        return self


def read(fields: dict[str, Any], kind: type[S]) -> S:
    """Check a map against a struct, ignoring unknown fields. Raises InvalidInput."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        # A key that is a bin names no field, so it is ignored like any other unknown one.
        if len(named := {k: v for k, v in fields.items() if type(k) is str}) < len(fields):
            return read(named, kind)
        raise InvalidInput(f"bad message: {error}") from None


def reply(request_id: int, body: object = None) -> "Envelope | ErrorReply":
    """Make the reply to a request from a struct, or the error from a `Rejected`.

    All replies share one type, so it is the asker who says which struct to read.
    """
    if isinstance(body, Rejected):
        return ErrorReply.of(body, request_id)
    return Envelope.of({"t": "reply", "id": request_id, **(msgspec.to_builtins(body) or {})})


# Sessions


class _Versioned(Message, tag="hello"):
    """The part of a hello that every version of the protocol shares."""

    protocol: Number


class Hello(_Versioned, tag="hello", kw_only=True):
    """Opens a session. `instance` stays the same across one client's reconnects."""

    client: str | None = _NIL
    instance: str
    role: str | None = _NIL
    node: str | None = _NIL


def read_hello(envelope: Envelope) -> Hello:
    """Check the version first, since another version's hello may have other fields."""
    if (theirs := envelope.read(_Versioned).protocol) != PROTOCOL:
        raise Rejected(
            f"the client speaks protocol {theirs} and this side speaks {PROTOCOL}; "
            "upgrade the older one"
        )
    return envelope.read(Hello)


class ChannelHello(Message, tag="hello", kw_only=True):
    """An agent opens a session for a local program, on a channel of its own connection."""

    client: str | None = _NIL
    instance: str
    via: int | None = None
    user: str = field(name="as")


class Welcome(Routed, tag="welcome"):
    """The broker accepts a session, and says who it takes the client to be."""

    protocol: int
    log: str
    time: float
    ping: float
    role: str
    user: str
    node: str | None = _NIL
    failover: float | None = None
    restored: float | None = None  # when this log began, if it began with a restore


class Ping(Message, tag="ping"): ...


class Pong(Routed, tag="pong"):
    """Answers a ping with the bus's clock. It also comes unasked, to test the connection."""

    time: float


class Bye(Routed, tag="bye"): ...


class Stranger(Routed, tag="stranger"):
    """The sender has no session for this client, which must connect again."""


class _Failure(Routed):
    """A `Rejected` on the wire."""

    code: str
    reason: str

    @classmethod
    def of(cls, error: Rejected, *more: Any) -> Self:
        return cls(error.code, str(error)[:_REASON_CHARS], *more)

    def error(self) -> Rejected:
        return rejection(self.code, self.reason)


class SessionRefused(_Failure, tag="refused"):
    """The session is over, and trying again will not help."""


class ErrorReply(_Failure, tag="error"):
    """A request or a stream has failed. The session goes on."""

    id: int


# Publishing


class PublishBatch(Message, tag="publish"):
    """Events numbered from `n`. The producer has its receipts for all numbers below `floor`."""

    producer: str
    n: Number
    floor: Number
    events: list[Any]  # each a bin or an `EventTerms`, and checked alone, so that it fails alone
    user: str | None = field(default=None, name="as")


class EventTerms(Struct, omit_defaults=True, gc=False):
    """An event that is stored only if its condition, or its publisher's lease, is as stated."""

    event: Any = None
    expect: Number | None = None
    lease: str | None = None
    fence: Number | None = None


class Receipt(Struct, omit_defaults=True, gc=False):
    """Says that `count` events from number `n` were stored, or with `code` that one was not."""

    n: int
    count: int = 0
    seq: int = 0
    stored: float = 0.0
    owner: str | UnsetType | None = UNSET
    code: str | None = None
    reason: str = ""

    @property
    def end(self) -> int:
        """The number after the last event that it covers."""
        return self.n + (self.count or 1)


class Receipts(Routed, tag="receipts"):
    """The answer to a batch. With `code`, the whole batch failed and no number was spent."""

    code: str | None = None
    reason: str = ""
    producer: str = ""
    receipts: Sequence[Receipt] = ()
    next: int | None = None


# Subscriptions and watches, which together are called streams


class OpenSubscription(Message, tag="subscribe", kw_only=True):
    """Starts `after` a seq, `since` a time, at the `first` event kept, or else now.

    A reader that resumes also gives the `log` that it was reading, and how far it had `acked`.
    With `shared`, an agent may serve it together with others that have the same filter.
    """

    durable: str | None = _NIL
    credit: Number | None = None
    since: Seconds | None = None
    first: bool | None = None
    log: str | None = None
    after: Number | None = None
    acked: Number | None = None
    id: Number
    filter: str | None = None
    shared: bool | None = None


class Subscribed(Routed, tag="subscribed"):
    """The subscription starts after `seq`. Without one, it stands by for a durable cursor."""

    id: int
    log: str
    head: int
    seq: int | None = _NIL


class EventBatch(Routed, tag="events"):
    """Events of a subscription. All that match up to `seq` have now been sent."""

    id: int
    events: list[bytes]
    seq: int


class Gap(Routed, tag="gap"):
    """Events are lost to this subscription, which goes on after `seq`."""

    id: int
    seq: int
    reason: str


class OpenWatch(Message, tag="watch"):
    """Asks for the open conditions that match, and then for each change to them."""

    id: Number
    filter: str | None = None


class ChangeBatch(Routed, tag="changes"):
    """Events that open conditions, or end them if their index is in `ended`.

    `seq` is present when nothing more is waiting, so that the watcher's view is complete.
    """

    id: int
    events: list[bytes]
    ended: list[int]
    seq: int | None = None


class Credit(Message, tag="credit"):
    """Lets the broker send that many more bytes of events on a stream."""

    id: Number
    size: Number = field(name="bytes")


class Ack(Message, tag="ack"):
    """A durable subscriber has dealt with all events up to `seq`."""

    id: Number
    seq: Number


class CancelStream(BaseRequest, tag="cancel"):
    """Ends a stream. If it has an `id`, the reply comes once the cursor is saved."""

    stream: Number


# Requests to the broker, each followed by its reply if that has fields


class LeaseRequest(BaseRequest, tag="lease"):
    """Takes a lease, or with `fence` renews it."""

    name: str
    holder: str
    ttl: Seconds
    fence: Number | None = None


class LeaseReply(Struct, omit_defaults=True):
    fence: int | None = None
    free_in: float | None = None  # in seconds, if another holder has the lease


class ReleaseRequest(BaseRequest, tag="release"):
    name: str
    fence: Number


class SyncRequest(BaseRequest, tag="sync"):
    """Is answered once the broker has read all that was sent before it."""


class StatusRequest(BaseRequest, tag="status"): ...


class SubscriberStatus(Struct):
    name: str
    scope: str
    filter: str
    lag: int
    connected: bool


class LeaseStatus(Struct):
    name: str
    scope: str
    holder: str


class StatusReply(Struct):
    """The broker's log, store and clients, as far as the asker may know them."""

    log: str
    scope: str  # the asker's
    first: int
    head: int
    store_bytes: int
    disk_full: bool
    subscribers: list[SubscriberStatus]
    leases: list[LeaseStatus]
    clients: int


class CoverageRequest(BaseRequest, tag="coverage"):
    """Asks which times the summaries of incidents cover, and that they catch up with the log."""

    through: Seconds | None = None  # the time that they are to reach; by default, the present


class CoverageReply(Struct):
    time: float
    coverage: bytes  # the msgpack of a `Coverage`, from ftbus/incidents/summary.py
    failure: str | None = None  # why they cannot catch up


class IncidentsRequest(BaseRequest, tag="incidents"):
    """Asks for a page of the summaries of those incidents that may touch a period."""

    since: Seconds
    until: Seconds
    after: Number = 0


class IncidentsReply(Struct):
    position: int  # pages belong together if this is the same
    summaries: bytes  # the msgpack of a list of `IncidentSummary`
    next: int | None  # the `after` of the next page, if there may be one
    damaged: int  # summaries that could not be read


class KeysRequest(BaseRequest, tag="keys"):
    skip: Number | None = None


class KeysReply(Struct):
    bus_key: str
    keys: list[Key]  # one page
    count: int  # on all pages


class NewKey(Struct):
    """A client's public key, and the rights that an operator wants it to have."""

    name: str
    public_key: str
    role: str
    spaces: list[str] | None = None


class AddKeysRequest(BaseRequest, tag="add_keys"):
    keys: list[NewKey]


class AddKeysReply(Struct):
    added: int


class RevokeKeysRequest(BaseRequest, tag="revoke_keys"):
    names: list[str]


class RotateKeysRequest(BaseRequest, tag="rotate_keys"):
    """Admits a second key for each of these names, with the rights of the first."""

    keys: list[NewKey]


class RetireKeysRequest(BaseRequest, tag="retire_keys"):
    """Revokes the older key of each name that has two, unless a client is connected with it."""

    names: list[str]


class DeleteSubscriberRequest(BaseRequest, tag="delete_subscriber"):
    scope: str
    name: str


# The node socket, where the agent itself answers


class AgentGreeting(Message, tag="node"):
    """The agent's answer to a hello. A `Welcome` follows each time that it has a broker."""

    protocol: int
    ping: float
    node: str
    observe: bool
    user: str


class Away(Message, tag="away"):
    """The program's session with the broker is over, until the next `Welcome`."""


class PostRequest(BaseRequest, tag="post"):
    """Hands events to the agent's spool, for a program that cannot wait for the broker."""

    producer: str
    n: Number
    events: list[Any]


class PostReply(Struct):
    refused: list[Receipt]


class SignalRequest(Struct):
    """A wrapper asks its agent to signal the command first. See ftbus/workload/consent.py."""

    rules: Number  # the version of the rules by which it ends its command
    consent: Number  # the wrapper's descriptor of that file
    reaper: Number  # this pid and the next are as the wrapper knows them
    witness: Number
    scheduled: bool  # as in the rank's identity


class BindRequest(BaseRequest, tag="bind"):
    """A rank asks to be bound to its chips, and to be told of the faults that hit its job."""

    job: str
    attempt: str | None = _NIL
    rank: Number | None = _NIL
    devices: DeviceIds | None = _NIL
    logic_ids: DeviceIds | None = _NIL
    observe: bool | None = _NIL
    # An older rank sends neither of these, and its agent then looks in /proc.
    explicit: bool | None = None  # its user has named `devices`, which are else only a hint
    visible: DeviceIds | None = None  # the chips that it can open, which `logic_ids` count
    launch: LaunchId | None = None
    recovers: str | None = None  # as in RANK_BOUND
    batches: bool | None = None  # its job is so large that its reports should go in batches
    signal: SignalRequest | None = None


class BindReply(Struct):
    doubt: str | None = None  # a warning for the rank's user
    watched: bool = False  # the agent can see the rank's process, and so will see it end
    recovers: bool | UnsetType = UNSET  # the agent has taken note of the request's `recovers`
    batches: bool | UnsetType = UNSET  # likewise; the agent then takes `answer` and `node_lease`


class ExplainRequest(BindRequest, tag="explain"):
    """`ftbus run --explain` asks how it would be bound, and is not bound."""


class ExplainReply(Struct):
    devices: Sequence[int]
    why: str
    doubt: str | None = None  # as in `BindReply`
    obstacle: str | None = None  # why the agent would not see which chips the command opens


class ListenRequest(BindRequest, tag="listen"):
    """A guard whose wrapper holds the binding asks only to be told of its job's faults."""


class ListenReply(Struct):
    batches: bool | UnsetType = UNSET  # as in `BindReply`


class ReportRequest(BaseRequest, tag="report"):
    """A rank's last report, which the agent publishes for it as the event `name`."""

    name: str
    reason: str | None = _NIL
    cause: str | None = _NIL


class AnswerRequest(BaseRequest, tag="answer"):
    """An event for the agent to merge with its like from other ranks. The reply means "on disk"."""

    event: bytes


class NodeLeaseRequest(BaseRequest, tag="node_lease"):
    """Takes a lease among one user's ranks on this node. The reply is a `LeaseReply`."""

    name: str
    ttl: Seconds


class LeaveRequest(BaseRequest, tag="leave"):
    """A rank ends its binding. `stuck` says that processes below it could not be killed."""

    reason: str | None = _NIL
    stuck: bool | None = _NIL


class RankHit(Message, tag="hit"):
    """The agent passes a rank an event about its job, without waiting for the broker."""

    event: bytes
    # Only for a rank that recovers: the event is a fault of its own chips, or of its whole node.
    own: bool | UnsetType = UNSET


class Unbound(Message, tag="unbound"):
    """The broker has refused a binding that the agent had accepted."""

    reason: str


# Every message above by its tag. `read_hello` and the broker tell the kinds of hello apart.
_KINDS = [each for each in globals().values() if isinstance(each, type(Message))]
_TYPES = {kind.__struct_config__.tag: kind for kind in _KINDS if issubclass(kind, Message)}
_TYPES["hello"] = Hello

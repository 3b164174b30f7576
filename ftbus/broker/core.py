"""The broker without its sockets and clocks: frames and the time go in, messages come out."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from ftbus.broker import records, reports, requests
from ftbus.broker.access import Principal
from ftbus.broker.callers import Caller
from ftbus.broker.delivery import Delivery
from ftbus.broker.ledger import Ledger, Outcome
from ftbus.broker.presence import Presence
from ftbus.broker.retention import enforce_retention
from ftbus.broker.session import Outgoing, Session
from ftbus.broker.streams import Subscription
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.event import Role
from ftbus.wire.frames import (
    PROTOCOL,
    Message,
    check_protocol,
    checked_name,
    error_message,
    optional,
    required,
    unpack_frame,
)

CLIENT_TIMEOUT_S = 20.0
_PINGS_PER_TIMEOUT = 4
_SLEW = 0.9


class Broker:
    """`wall` is the Unix time and `uptime` a steady clock. The driver keeps both up to date."""

    def __init__(
        self,
        ledger: Ledger,
        identify: Callable[[Hashable], Caller],
        timeout_s: float = CLIENT_TIMEOUT_S,
    ) -> None:
        self.ledger = ledger
        self.delivery = Delivery(ledger)
        self.presence = Presence(ledger, timeout_s)
        self.timeout_s = timeout_s
        # Set in a cluster: how long a client waits for an answer before it tries another broker.
        self.failover_s: float | None = None
        self.wall = self.uptime = 0.0
        self.sessions: dict[Hashable, Session] = {}
        self._identify = identify
        self._instances: dict[tuple[str, str], Session] = {}
        self._outgoing: Outgoing = {}
        self._ticked: float | None = None
        self._claimed_elsewhere: set[tuple[str, str]] = set()
        self._handlers: dict[str, Callable[[Session, Message], None]] = {
            "publish": self._publish,
            "ping": self._ping,
            "subscribe": self.delivery.subscribe,
            "watch": self.delivery.watch,
            "credit": self.delivery.credit,
            "ack": self.delivery.ack,
            "cancel": self._cancel,
            "lease": partial(self._request, requests.lease),
            "release": partial(self._request, requests.lease),
            "add_keys": partial(self._request, requests.key_change),
            "revoke_keys": partial(self._request, requests.key_change),
            "keys": self._keys,
            "status": self._status,
            "sync": partial(_reply, fields={}),
            "bye": lambda session, _: self._close(session),
        }

    @property
    def tick_s(self) -> float:
        return min(1.0, self.timeout_s / 10)

    def set_time(self, wall: float, uptime: float) -> None:
        """If the host's clock steps back, ours runs slow until they meet: leases must still end."""
        slewed = self.wall + _SLEW * (uptime - self.uptime)
        self.wall, self.uptime = max(wall, slewed, self.ledger.state.header.clock), uptime

    def receive(self, peer: Hashable, frame: bytes) -> None:
        if session := self.sessions.get(peer):
            session.heard = self.uptime
        try:
            for message in unpack_frame(frame):
                self._dispatch(peer, message)
        except Rejected as error:
            self._outgoing.setdefault(peer, []).append(error_message("refused", error))
            self.disconnect(peer)
        session = self.sessions.get(peer)
        if session and session.is_agent and session.principal.node:
            self.presence.heard(session.principal.node, session.instance, self.uptime)

    def _dispatch(self, peer: Hashable, message: Message) -> None:
        """Raises Rejected where the whole connection is at fault."""
        session = self.sessions.get(peer)
        channel = optional(message, "via", int)
        if message["t"] == "hello" and channel is None:
            self._greet(peer, message)
        elif session is None:
            if message["t"] != "bye" and not self._outgoing.get(peer):
                self._outgoing[peer] = [{"t": "stranger"}]
        elif message["t"] == "hello" and channel is not None:
            self._open_channel(session, channel, message)
        elif target := session if channel is None else session.channels.get(channel):
            self._handle(target, message)

    def _handle(self, session: Session, message: Message) -> None:
        try:
            if handler := self._handlers.get(message["t"]):
                handler(session, message)
            elif "id" in message:
                raise InvalidInput(f"this broker does not know the request {message['t'][:40]!r}")
        except Rejected as error:
            if type(message.get("id")) is int:
                session.send(error_message("error", error, id=message["id"]))
            else:
                session.send(error_message("refused", error))
                self._close(session)

    def _greet(self, peer: Hashable, hello: Message) -> None:
        check_protocol(hello)
        caller = self._identify(peer)
        session = self._new_session(peer, None, caller.principal(hello, self.ledger.state), hello)
        session.public_key = caller.public_key
        session.is_agent = hello.get("role") == Role.AGENT
        self.disconnect(peer)
        # A client that reconnects must not wait for its own old session to time out.
        if previous := self._instances.get(_identity(session)):
            if previous.instance != session.instance:
                previous.send(_supplanted(previous))
            self._close(previous)
        self.sessions[peer] = self._instances[_identity(session)] = session
        if self.failover_s is None:
            self._welcome(session)
        else:
            # So that it knows all that another broker told the client.
            self.ledger.propose(
                records.BARRIER, lambda _: self._welcome(session, failover=self.failover_s)
            )

    def _open_channel(self, agent: Session, channel: int, hello: Message) -> None:
        principal = agent.principal.on_behalf_of(checked_name(required(hello, "as", str), "a user"))
        if previous := agent.channels.get(channel):
            self._close(previous)
        session = agent.channels[channel] = self._new_session(agent.peer, channel, principal, hello)
        self._welcome(session)

    def _new_session(
        self, peer: Hashable, channel: int | None, principal: Principal, hello: Message
    ) -> Session:
        client = checked_name(optional(hello, "client", str) or "client", "a client's name")
        instance = checked_name(required(hello, "instance", str), "a client's instance")
        return Session(
            peer, channel, principal, client, instance, None, self.uptime, self._outgoing
        )

    def _welcome(self, session: Session, **more: object) -> None:
        principal = session.principal
        # Pings are most of an idle broker's work, and only an agent's silence has consequences.
        pings = _PINGS_PER_TIMEOUT if session.is_agent else _PINGS_PER_TIMEOUT - 1
        session.send(
            {
                "t": "welcome",
                "protocol": PROTOCOL,
                "log": self.ledger.state.header.log,
                "time": self._bus_time(),
                "ping": self.timeout_s / pings,
                "role": principal.role.value,
                "user": principal.user,
                "node": principal.node,
                **more,
            }
        )

    def _bus_time(self) -> float:
        return max(self.wall, self.ledger.state.header.clock)

    def _ping(self, session: Session, _: Message) -> None:
        session.send({"t": "pong", "time": self._bus_time()})
        for each in (session, *session.channels.values()):
            self.delivery.report_progress(each)

    def _publish(self, session: Session, message: Message) -> None:
        batch = requests.publish(session.principal, message)
        producer = message["producer"]

        def acknowledge(outcome: Outcome) -> None:
            if isinstance(outcome, Rejected):
                session.send(error_message("receipts", outcome, producer=producer))
            else:
                session.send({"t": "receipts", "producer": producer, **outcome})

        self.ledger.propose(batch, acknowledge)

    def _request(
        self,
        to_record: Callable[[Principal, Message], records.Record],
        session: Session,
        message: Message,
    ) -> None:
        request_id = required(message, "id", int)

        def reply(outcome: Outcome) -> None:
            if isinstance(outcome, Rejected):
                session.send(error_message("error", outcome, id=request_id))
            else:
                session.send({"t": "reply", "id": request_id, **outcome})

        self.ledger.propose(to_record(session.principal, message), reply)

    def _cancel(self, session: Session, message: Message) -> None:
        if stream := session.streams.get(required(message, "stream", int)):
            self.delivery.close(stream)
        if "id" in message:
            # Behind the cursor's record, so that the reply means that it is saved.
            self._request(lambda *_: records.BARRIER, session, message)

    def _keys(self, session: Session, message: Message) -> None:
        skip = optional(message, "skip", int) or 0
        _reply(session, message, reports.keys(self.ledger.state, session.principal, skip))

    def _status(self, session: Session, message: Message) -> None:
        status = reports.status(self.ledger, session.principal, self._bus_time())
        _reply(session, message, status | {"clients": len(self.sessions)})

    def commit(self, entries: Sequence[records.Entry]) -> None:
        """Apply entries that have their place in the log, then deliver, then acknowledge.

        In that order, a publisher's own watches show its event by the time it has its receipt.
        """
        appended, outcomes = self.ledger.commit(entries)
        self.delivery.deliver(appended)
        # Before anything is sent; but after it is offered, or a cursor would pass over it.
        if any(isinstance(entry.record, records.RevokeKeys) for entry in entries):
            self._expel_revoked()
        self.delivery.flush()
        self.ledger.answer(entries, outcomes)
        if not self.ledger.full:
            self.delivery.promote_standbys()

    def notice(self, record: records.Record) -> None:
        """What another broker's record, now committed, means for the sessions here."""
        match record:
            case records.AgentHeard(node=node) if self.presence.is_elsewhere(node):
                rival = self._instances.get((Principal(Role.AGENT, node, node).scope, ""))
                if rival and rival.instance != record.instance:
                    rival.send(_supplanted(rival))
                    self._close(rival)
            case records.ClaimCursor():
                self._claimed_elsewhere.add((record.scope, record.name))

    def _expel_revoked(self) -> None:
        for session in list(self.sessions.values()):
            if session.public_key and not self.ledger.state.admitted(session.public_key):
                session.send(
                    error_message("refused", NotPermitted("this client's key was revoked"))
                )
                self._close(session)

    def tick(self) -> None:
        """Call this every `tick_s`."""
        if self._ticked is None or self.uptime - self._ticked > self.timeout_s / _PINGS_PER_TIMEOUT:
            self.presence.count_afresh()
            for session in self.sessions.values():
                session.heard = self.uptime
        self._ticked = self.uptime
        oldest = self.uptime - self.timeout_s
        for session in [each for each in self.sessions.values() if each.heard < oldest]:
            self._close(session)
        self.presence.check(self.uptime)
        self.ledger.retry_postponed()
        self.delivery.promote_standbys()
        self._probe_contested()
        enforce_retention(self.ledger, self._bus_time())

    def _probe_contested(self) -> None:
        """A send to a dead process fails at once, so its standby need not wait for the time-out."""
        cursors = self.ledger.state.cursors
        self._claimed_elsewhere = {
            key
            for key in self._claimed_elsewhere
            if key in cursors and cursors[key].broker == self.ledger.broker
        }
        if contested := self.delivery.contested() | self._claimed_elsewhere:
            for session in self.sessions.values():
                if any(
                    isinstance(stream, Subscription)
                    and (session.principal.scope, stream.durable) in contested
                    for stream in session.streams.values()
                ):
                    session.send({"t": "pong", "time": self._bus_time()})

    def disconnect(self, peer: Hashable) -> None:
        if session := self.sessions.get(peer):
            self._close(session)

    def _close(self, session: Session) -> None:
        for channel in list(session.channels.values()):
            self._close(channel)
        for stream in list(session.streams.values()):
            self.delivery.close(stream)
        session.open = False
        if session.channel is None:
            del self.sessions[session.peer]
            del self._instances[_identity(session)]
        else:
            del self.sessions[session.peer].channels[session.channel]

    def take_outgoing(self) -> Outgoing:
        self.delivery.flush()
        outgoing = dict(self._outgoing)
        self._outgoing.clear()
        return outgoing


def _reply(session: Session, request: Message, fields: Message) -> None:
    session.send({"t": "reply", "id": required(request, "id", int), **fields})


def _supplanted(agent: Session) -> Message:
    taken = Rejected(f"another agent has connected as {agent.principal.node}")
    return error_message("refused", taken)


def _identity(session: Session) -> tuple[str, str]:
    """A node has one agent: two would undo each other's conditions."""
    return session.principal.scope, "" if session.is_agent else session.instance

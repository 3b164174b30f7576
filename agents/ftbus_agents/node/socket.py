"""The node socket: greets local programs under their own Unix names, and hands on what they say."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct

from ftbus import limits
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.wire import messages
from ftbus.wire.addresses import checked_url
from ftbus.wire.frames import checked_name, unpack_frame
from ftbus.wire.messages import Envelope, Hello, Message
from ftbus.wire.router import Peer, Router, user_name

log = logging.getLogger(__name__)

_PING_S = 5.0
_DORMANT_PINGS = 4
_FRAMES_PER_READ = 64
_BYTES_PER_READ = 256 * 1024


@dataclass(eq=False, slots=True)
class LocalClient:
    peer: Peer
    user: str
    pid: int  # 0 if it is outside the agent's pid namespace
    channel: int
    name: str
    instance: str
    silent_pings: int = 0
    open: bool = True
    waiting: deque[tuple[Envelope, int]] = field(default_factory=deque)  # to relay, with sizes


# Takes a request of its type. Returns the body of the reply, or None if it sends the reply
# itself. Raises Rejected.
Handler = Callable[[LocalClient, Any], Struct | None]


class NodeSocket:
    def __init__(self, path: Path, node: str, observe: bool, now: Callable[[], float]) -> None:
        self.url = checked_url(f"ipc://{path}")
        self.handlers: dict[type[Message], Handler] = {}  # for what the agent answers itself
        self.relay: Callable[[LocalClient, Envelope], None] = lambda *_: None  # for the rest
        self.on_arrival: list[Callable[[LocalClient], None]] = []
        self.on_departure: list[Callable[[LocalClient], None]] = []
        # Called with True when a client has long been silent, and with False when it speaks again.
        self.on_dormancy: Callable[[LocalClient, bool], None] = lambda *_: None
        self.clients: dict[Peer, LocalClient] = {}
        self._node, self._observe = node, observe
        self._now = now
        self._channels = itertools.count(1)
        self._outgoing: dict[Peer, list[Message | Envelope]] = {}
        self._loop = asyncio.get_running_loop()
        self._router = Router(self._read)
        self._closed = False
        try:
            self._router.bind(self.url, everyone=True)
        except BaseException:
            self._router.close()
            raise

    def send(self, client: LocalClient, message: Message | Envelope) -> None:
        """Queue a message for the end of this loop turn. `flush` sends it at once."""
        if client.open:
            self._queue(client.peer, message)

    def _queue(self, peer: Peer, message: Message | Envelope) -> None:
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self._outgoing.setdefault(peer, []).append(message)

    def flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, {}
        if self._closed or not outgoing:
            return
        for peer, queued in outgoing.items():
            if not self._router.send(peer, queued):
                self._forget(peer)
        self._router.reader.recheck()

    def expel(self, peer: Peer, why: Rejected) -> None:
        self._queue(peer, messages.SessionRefused.of(why))
        self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        if client := self.clients.pop(peer, None):
            client.open = False
            for departed in self.on_departure:
                departed(client)

    def _read(self) -> None:
        size = 0
        for count, (peer, frame) in enumerate(self._router.frames(), 1):
            try:
                for message in unpack_frame(frame):
                    self._dispatch(peer, message)
            except Rejected as error:
                self.expel(peer, error)
            except Exception:
                log.exception("dropping the local client at %s", peer.address)
                self._forget(peer)
            size += len(frame)
            if count == _FRAMES_PER_READ or size >= _BYTES_PER_READ:
                break

    def _dispatch(self, peer: Peer, message: Envelope) -> None:
        kind, client = message.kind, self.clients.get(peer)
        if client is not None:
            self._note_heard(client)
        if kind is Hello:
            self._greet(peer, messages.read_hello(message))
        elif kind is messages.Bye:
            self._forget(peer)
        elif client is None:
            if peer not in self._outgoing:
                self._queue(peer, messages.Stranger())
        elif kind is messages.Ping:
            self.send(client, messages.Pong(self._now()))
        elif kind and kind in self.handlers:
            self.answer(client, message, self.handlers[kind])
        else:
            self.relay(client, message)

    def _note_heard(self, client: LocalClient) -> None:
        if client.silent_pings > _DORMANT_PINGS:
            self.on_dormancy(client, False)
        client.silent_pings = 0

    def answer(self, client: LocalClient, message: Envelope, handler: Handler) -> None:
        assert message.kind is not None
        request_id = message.id
        try:
            reply = handler(client, message.read(message.kind))
        except Rejected as error:
            if type(request_id) is int:
                self.send(client, messages.ErrorReply.of(error, request_id))
            else:
                self.expel(client.peer, error)
        else:
            if reply is not None and type(request_id) is int:
                self.send(client, messages.reply(request_id, reply))

    def _greet(self, peer: Peer, hello: Hello) -> None:
        if peer.uid is None:
            raise NotPermitted("the agent cannot tell which user is calling")
        if hello.role is not None:
            raise NotPermitted(
                f"{self.url} is a node socket, which grants no role; use a broker's URL"
            )
        user = user_name(peer.uid)
        name = checked_name(hello.client or "client", "a client's name")
        instance = checked_name(hello.instance, "a client's instance")
        theirs = [each for each in self.clients.values() if each.user == user]
        replaced = [each for each in theirs if each.instance == instance or each.peer == peer]
        for each in replaced:
            self._forget(each.peer)
        if len(theirs) - len(replaced) >= limits.LOCAL_CLIENTS_PER_USER:
            raise InvalidInput(f"{user} already has {limits.LOCAL_CLIENTS_PER_USER} clients here")
        client = LocalClient(peer, user, peer.pid or 0, next(self._channels), name, instance)
        self.clients[peer] = client
        greeting = messages.AgentGreeting(
            messages.PROTOCOL, _PING_S, self._node, self._observe, user
        )
        self.send(client, greeting)
        for arrived in self.on_arrival:
            arrived(client)

    async def run(self) -> None:
        """A silent client may be only stopped or busy. One that has gone cannot be sent to."""
        while True:
            await asyncio.sleep(_PING_S)
            for client in self.clients.values():
                if client.silent_pings:
                    self.send(client, messages.Pong(self._now()))
                if client.silent_pings == _DORMANT_PINGS:
                    self.on_dormancy(client, True)
                client.silent_pings += 1

    def close(self) -> None:
        self.flush()
        self._closed = True
        self._router.close()

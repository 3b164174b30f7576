"""The node socket, on which any local program can reach the bus without a key.

The socket greets each program under its Unix user's name, and answers its pings. A rank's requests
go to `RankSessions`, which answers them with or without a broker. All else goes to the `Relay`.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

from ftbus import limits
from ftbus.errors import BusError, InvalidInput, NotPermitted, Rejected
from ftbus.wire import messages
from ftbus.wire.addresses import checked_url
from ftbus.wire.frames import checked_name, unpack_frame
from ftbus.wire.messages import Envelope, Hello, Message
from ftbus.wire.peers import ConnectionTable, Peer, user_name
from ftbus.wire.router import Router
from ftbus_agents.node.localclient import LocalClient
from ftbus_agents.node.ranks.sessions import RankSessions
from ftbus_agents.node.relay import Relay
from ftbus_agents.node.settings import AgentSettings

log = logging.getLogger(__name__)

_PING_S = 5.0
_DORMANT_PINGS = 4  # a client that is silent for this many intervals counts as hung
_FRAMES_PER_READ = 64
_BYTES_PER_READ = 256 * 1024


@dataclass(eq=False)
class NodeSocket:
    """Owns the listening socket, its `clients`, and the messages that are queued for them."""

    settings: AgentSettings
    now: Callable[[], float]  # the bus's clock
    ranks: RankSessions
    relay: Relay

    def __post_init__(self) -> None:
        self.url = checked_url(f"ipc://{self.settings.socket}")
        self.clients: dict[Peer, LocalClient] = {}
        self._channels = itertools.count(1)
        self._outgoing: dict[Peer, list[Message | Envelope]] = {}
        # A client that binds a rank costs a pidfd as well as its socket.
        table = ConnectionTable(limits.LOCAL_CONNECTIONS_PER_USER, files_each=2)
        self._router = Router(self._read, table)
        self._closed = False

    def listen(self) -> None:
        try:
            self._router.bind(self.url, everyone=True)
        except BusError as error:
            raise BusError(f"{error}; --socket names another place") from None

    def _queue(self, peer: Peer, message: Message | Envelope) -> None:
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.setdefault(peer, []).append(message)

    def _flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, {}
        if self._closed or not outgoing:
            return
        for peer, queued in outgoing.items():
            if not self._router.send(peer, queued):
                self._forget(peer)

    def _expel(self, peer: Peer, why: Rejected) -> None:
        self._queue(peer, messages.SessionRefused.of(why))
        self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        if client := self.clients.pop(peer, None):
            client.open = False
            self.relay.client_left(client)
            self.ranks.client_left(client)

    def _read(self) -> None:
        """Read a bounded number of frames, so that a flood cannot stall the event loop."""
        size = 0
        for count, (peer, frame) in enumerate(self._router.frames(), 1):
            try:
                for message in unpack_frame(frame):
                    self._dispatch(peer, message)
            except Rejected as error:
                self._expel(peer, error)
            except Exception:
                log.exception("dropping the local client at %s", peer.address)
                self._forget(peer)
            size += len(frame)
            if count == _FRAMES_PER_READ or size >= _BYTES_PER_READ:
                break

    def _dispatch(self, peer: Peer, message: Envelope) -> None:
        kind, client = message.kind, self.clients.get(peer)
        if client is not None:
            if client.silent_pings > _DORMANT_PINGS:  # it was suspended
                self.relay.open_channel(client)
            client.silent_pings = 0
        if kind is Hello:
            self._greet(peer, messages.read_hello(message))
        elif kind is messages.Bye:
            self._forget(peer)
        elif client is None:
            if peer not in self._outgoing:
                self._queue(peer, messages.Stranger())
        elif kind is messages.Ping:
            client.send(messages.Pong(self.now()))
        elif kind and kind in self.ranks.handlers:
            client.answer(message, self.ranks.handlers[kind])
        else:
            self.relay.enqueue(client, message)

    def _greet(self, peer: Peer, hello: Hello) -> None:
        assert peer.uid is not None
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
        pid, channel = peer.pid or 0, next(self._channels)
        client = LocalClient(
            peer, user, pid, channel, name, instance, self._queue, self._flush, self._expel
        )
        self.clients[peer] = client
        node, observe = self.settings.node, self.settings.observe
        client.send(messages.AgentGreeting(messages.PROTOCOL, _PING_S, node, observe, user))
        self.relay.open_channel(client)

    async def run(self) -> None:
        """Find the clients that have gone, and suspend those that hang.

        Silence proves nothing, since a client may be stopped or busy. So each silent client is
        sent a message, which fails only if it has really gone.
        """
        while True:
            await asyncio.sleep(_PING_S)
            for client in self.clients.values():
                if client.silent_pings:
                    client.send(messages.Pong(self.now()))
                if client.silent_pings == _DORMANT_PINGS:
                    self.relay.suspend(client)
                client.silent_pings += 1

    def close(self) -> None:
        self._flush()
        self._closed = True
        self._router.close()

"""A program that is connected to the node socket, as the rest of the agent sees it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from ftbus.errors import Rejected
from ftbus.wire import messages
from ftbus.wire.messages import Envelope, Message
from ftbus.wire.peers import Peer

# Takes a request of its type, and may raise Rejected. It returns the body of the reply, or None
# if it sends the reply itself.
RequestHandler = Callable[["LocalClient", Any], Struct | None]


@dataclass(eq=False, slots=True)
class LocalClient:
    """One connected program. The kernel, and not the program, has named its `user` and `pid`."""

    peer: Peer
    user: str
    pid: int  # 0 if it is outside the agent's pid namespace
    channel: int  # its number within the agent's connection to the broker
    name: str
    instance: str
    # These three are the socket's, so that other parts can answer without knowing the socket.
    queue: Callable[[Peer, Message | Envelope], None]
    flush: Callable[[], None]  # sends at once what is queued, for all clients
    expel: Callable[[Peer, Rejected], None]
    silent_pings: int = 0  # ping intervals since it last spoke
    open: bool = True
    waiting: deque[tuple[Envelope, int]] = field(default_factory=deque)  # to relay, with sizes

    def send(self, message: Message | Envelope) -> None:
        """Queue a message for the end of this turn of the event loop, unless the client is gone."""
        if self.open:
            self.queue(self.peer, message)

    def answer(self, request: Envelope, handler: RequestHandler) -> None:
        """Send the handler's reply or its error. A bad request with no id ends the session."""
        assert request.kind is not None
        try:
            reply = handler(self, request.read(request.kind))
        except Rejected as error:
            if type(request.id) is int:
                self.send(messages.ErrorReply.of(error, request.id))
            else:
                self.expel(self.peer, error)
        else:
            if reply is not None and type(request.id) is int:
                self.send(messages.reply(request.id, reply))

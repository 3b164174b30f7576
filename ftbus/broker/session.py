"""One client's standing with the broker: who it is, and what is to be sent to it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ftbus.access import Principal
from ftbus.wire.messages import Envelope, Routed

if TYPE_CHECKING:
    from ftbus.broker.streams import Stream

Outgoing = dict[Hashable, list[Routed | Envelope]]


@dataclass(eq=False, slots=True)
class Session:
    """A connection, or one channel of an agent's connection, which is a local program's."""

    peer: Hashable
    channel: int | None
    principal: Principal
    client: str
    instance: str  # the same across one client's reconnects
    public_key: str | None
    heard: float
    outgoing: Outgoing
    is_agent: bool = False  # the node's daemon itself, and not a command that holds its key
    open: bool = True
    streams: dict[int, "Stream"] = field(default_factory=dict)
    channels: dict[int, "Session"] = field(default_factory=dict)

    def send(self, message: Routed | Envelope) -> None:
        if self.open:
            message.via = self.channel
            self.outgoing.setdefault(self.peer, []).append(message)

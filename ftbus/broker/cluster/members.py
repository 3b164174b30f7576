"""This module decides which batches are applied, and which brokers are alive.

A broker takes a new name for each term of service, and numbers that term's batches. Only its next
number is applied, and none once a BrokerGone has ended the term. So a message that is sent twice,
arrives late, or comes from a broker that was given up for dead changes nothing.
"""

from ftbus.broker.cluster.batches import Batch
from ftbus.broker.records import BrokerGone
from ftbus.broker.state import ClusterMember, State

SILENCE_S = 5.0
# An ended term is remembered for this many messages, so that its first cannot begin it again.
_REMEMBERED_MESSAGES = 100_000


def admit(state: State, batch: Batch) -> bool:
    """Say whether the batch at the state's position is to be applied, and record it if so.

    The answer depends only on the log, so every broker decides alike.
    """
    members, position = state.members, state.header.position
    if members.get(batch.broker, ClusterMember(0)) != ClusterMember(batch.number):
        return False
    members[batch.broker] = ClusterMember(batch.number + 1)
    for entry in batch.entries:
        if isinstance(gone := entry.record, BrokerGone):
            members[gone.broker] = ClusterMember(0, left=position)
    if batch.number == 0:
        for name, member in list(members.items()):
            if member.left is not None and member.left < position - _REMEMBERED_MESSAGES:
                del members[name]
    return True


def living(state: State) -> dict[str, ClusterMember]:
    return {name: member for name, member in state.members.items() if member.left is None}


class FailureDetector:
    """This finds the brokers that have stopped appending batches.

    It keeps the time at which it last saw each broker's batch number change. That time is this
    host's monotonic one, so no other host's clock matters.
    """

    def __init__(self) -> None:
        self._changed: dict[str, tuple[ClusterMember, float]] = {}

    def silent(self, state: State, current_as_of: float, now: float) -> list[str]:
        """Name the brokers that have been silent for too long.

        `state` must hold every batch that was stored before `current_as_of`. Silence counts only up
        to then, so that a broker which is behind does not blame the others.
        """
        before, self._changed = self._changed, {}
        for name, member in living(state).items():
            seen = before.get(name)
            self._changed[name] = seen if seen and seen[0] == member else (member, now)
        return [name for name, (_, at) in self._changed.items() if current_as_of - at > SILENCE_S]

"""The sessions of the node's bound ranks, and the ways to find them."""

import math
import time
from dataclasses import dataclass, field

from ftbus.events.event import Draft, Event, Role
from ftbus.wire.messages import BindRequest
from ftbus.workload import rules
from ftbus_agents.node.conditions import condition_name
from ftbus_agents.node.localclient import LocalClient
from ftbus_agents.node.ranks.boundrank import BoundRank


@dataclass(eq=False, slots=True)
class BoundSession:
    """A bound rank, and what this run of the agent has seen of it."""

    rank: BoundRank
    client: LocalClient | None = None  # None: adopted, and not yet reconnected
    request: BindRequest | None = None
    answered_at: float = -math.inf  # when the agent last answered a roll call for it
    connected_at: float = field(default_factory=time.monotonic)  # when it last had a connection
    has_reported: bool = False
    final_report: str | None = None  # that event's id, once its batch has been published
    leaving: str | None = None  # why it is to be unbound after that
    abort_cause: str | None = None  # the id of the event for which its attempt is aborting

    @property
    def batches(self) -> bool:
        return bool(self.request and self.request.batches)


class SessionRegistry(dict[str, BoundSession]):
    """The sessions, by their ranks' conditions. Only `RankSessions` adds and removes them."""

    def has(self, session: BoundSession) -> bool:
        return self.get(session.rank.condition) is session

    def of(self, user: str | None, instance: str) -> BoundSession | None:
        return self.get(condition_name("rank", user or "", instance))

    def hit_by(self, event: Event) -> list[BoundSession]:
        """Return the sessions of the job, owner, attempt and launch that an event is about."""
        return [
            session
            for session in self.values()
            if session.rank.job == event.job
            and event.owner in (None, session.rank.user)
            and (event.role != Role.LOCAL or session.rank.attempt or not event.attempt)
            and rules.concerns(event, session.rank.attempt, session.rank.launch)
        ]

    def count_ranks(self, draft: Draft, user: str) -> int:
        """Count the ranks on this node of the attempt that an event is about."""
        bound = (session.rank for session in self.values())
        return sum(
            (rank.user, rank.job, rank.attempt) == (user, draft.job, draft.attempt)
            for rank in bound
            if rank.recovers != "standby"
        )

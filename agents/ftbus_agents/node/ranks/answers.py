"""Takes what all the ranks of a large job say or ask at once, so that the broker hears it once.

That is their answers to a roll call, to an agreement on a step and to a recovery, their reports of
errors, and their requests for a lease.
"""

import time
from functools import partial

from ftbus import limits
from ftbus.access import Principal
from ftbus.client.spool import Spool
from ftbus.errors import InvalidInput
from ftbus.events.event import Draft, Event, Role, draft_of
from ftbus.events.raw import to_event
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import AnswerRequest, LeaseReply, NodeLeaseRequest
from ftbus_agents.node.localclient import LocalClient, RequestHandler
from ftbus_agents.node.ranks.batches import PendingReport, ReportBatches
from ftbus_agents.node.ranks.registry import SessionRegistry

_ANSWER_BYTES = 3 * 1024  # so that a whole batch of them fits into one event


class RankAnswers:
    """Owns the batches of answers, and the leases that the node's ranks hold among themselves."""

    def __init__(self, spool: Spool, sessions: SessionRegistry) -> None:
        self.handlers: dict[type[messages.Message], RequestHandler] = {
            AnswerRequest: self._take_answer,
            NodeLeaseRequest: self._take_lease,
        }
        self._spool, self._sessions = spool, sessions
        self._event_ids = wire.event_ids()
        self._batches = ReportBatches(self._hand_over)
        self.send_all = self._batches.send_all
        # By user and name: the holder's instance, and when the lease runs out.
        self._leases: dict[tuple[str, str], tuple[str, float]] = {}

    def _take_answer(self, client: LocalClient, request: AnswerRequest) -> None:
        """Reply once the answer is on disk. If the agent refuses or dies, the rank sends it."""
        reply = partial(client.send, messages.reply(request.required_id()))
        event = Principal(Role.LOCAL, client.user, self._spool.node).admit(request.event)
        if event.condition is not None or len(request.event) > _ANSWER_BYTES:
            raise InvalidInput(f"an answer is no condition, and has {_ANSWER_BYTES} bytes at most")
        draft = draft_of(to_event(event))
        report = PendingReport(client, draft, lambda _: self._spool.after_sync(reply))
        self._batches.add(report, client.user, self._sessions.count_ranks(draft, client.user))

    def _hand_over(self, draft: Draft, user: str) -> Event:
        """Queue an event behind the user's others, since a program may give any number of them."""
        event, _ = wire.from_draft(draft, next(self._event_ids), "rank", time.time())
        self._spool.hand_over(event, user)
        return event

    def _take_lease(self, client: LocalClient, request: NodeLeaseRequest) -> LeaseReply:
        key, now = (client.user, checked_name(request.name, "a lease's name")), time.monotonic()
        self._leases = {key: lease for key, lease in self._leases.items() if lease[1] > now}
        holder, ends = self._leases.get(key, (client.instance, now))
        if holder != client.instance:
            return LeaseReply(free_in=ends - now)
        # These leases only save work. So past the limit they are granted, and not recorded.
        if len(self._leases) < limits.LEASES_PER_USER:
            self._leases[key] = holder, now + min(request.ttl, limits.LEASE_SECONDS)
        return LeaseReply()

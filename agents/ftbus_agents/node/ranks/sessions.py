"""Serves the ranks that run under `ftbus run` or a guard. None of this needs a broker.

A rank's session has these steps:

1. The rank asks to be *bound*. The agent works out its chips, and opens RANK_BOUND for it.
   Once its processes open chips, that condition is kept up to date with the chips that they hold.
2. While it runs, the agent sends it a `hit` for each fault on its job's chips, and for each
   failure of a peer on this node. The rank itself decides whether to end.
3. It makes at most one *final report* (aborted, dead or checkpointed), and leaves. If its process
   ends first, the agent makes the report for it.

Sessions are kept in spool notes, and a restarted agent adopts them.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial

import msgspec
from msgspec import UNSET

from ftbus.client.spool import Spool
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.catalog import Kind, Note, ranks, recovery, stragglers
from ftbus.events.event import Draft, Event, Role
from ftbus.health import read_problem
from ftbus.launches import launches_of, with_launches
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import BindReply, BindRequest, LeaveRequest, ListenRequest, ReportRequest
from ftbus.workload import processes, rules
from ftbus.workload.chips import UNTIL_OPENED
from ftbus_agents.node.bindings import Bindings, ListChips
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.holders import ChipHolders
from ftbus_agents.node.localclient import LocalClient, RequestHandler
from ftbus_agents.node.ranks.answers import RankAnswers
from ftbus_agents.node.ranks.batches import PendingReport, ReportBatches
from ftbus_agents.node.ranks.boundrank import BoundRank, binding_warning, read_rank
from ftbus_agents.node.ranks.exits import LEFT_UNSEEN, ExitWatch
from ftbus_agents.node.ranks.hints import INSPECTION_S, choose_chips, inspect_older_rank
from ftbus_agents.node.ranks.registry import BoundSession, SessionRegistry
from ftbus_agents.node.ranks.signalling import CommandSignaller
from ftbus_agents.node.ranks.stopped import StoppedRanks
from ftbus_agents.node.ranks.unkillable import UnkillableWatch
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.node.sources.reporter import FaultReporter

log = logging.getLogger(__name__)

_NOTE = "rank/"
_ABORTED, _DEAD = ranks.FTB_MPI_PROCS_ABORTED, ranks.FTB_MPI_PROCS_DEAD
_FINAL_REPORTS = {
    kind.name: kind
    for kind in (_ABORTED, _DEAD, ranks.FTB_MPI_PROCS_CKPTED, ranks.FTB_MPI_PROCS_CKPT_FAIL)
}
_REASON_CHARS = 1000


@dataclass(eq=False)
class RankSessions:
    """Owns the sessions of the node's ranks, and knows which clients listen for which job."""

    settings: AgentSettings
    bus: BusView
    spool: Spool
    conditions: OwnConditions
    bindings: Bindings
    holders: ChipHolders
    reporter: FaultReporter
    list_chips: ListChips

    def __post_init__(self) -> None:
        self._sessions = sessions = SessionRegistry()
        self._batches = ReportBatches(lambda draft, user: self.spool.publish(draft, user=user))
        self._answers = RankAnswers(self.spool, sessions)
        self.handlers: dict[type[messages.Message], RequestHandler] = {
            BindRequest: self._bind,
            messages.ExplainRequest: self._explain,
            ListenRequest: self._listen,
            ReportRequest: self._report,
            LeaveRequest: self._leave,
            **self._answers.handlers,
        }
        # Each is called with a standby as it was bound, and the rank that it has taken.
        self.on_takeover: list[Callable[[BoundRank, int], None]] = []
        self.signaller = CommandSignaller(self.bus.connection.now)
        self._loop = asyncio.get_running_loop()
        self._unkillable = UnkillableWatch(self.spool, self.conditions, self.list_chips)
        self._exits = ExitWatch(sessions, self._report_exit, self._unbind)
        self._stopped = StoppedRanks(sessions, self.bus, self.settings.observe, self._publish_for)
        self._listeners: dict[LocalClient, str] = {}  # and their jobs
        self._inspections: set[asyncio.Task[None]] = set()

    def adopt_saved(self) -> None:
        """Take over the ranks that the agent's last run had bound."""
        for rank in msgspec.convert(self.spool.recall_all(_NOTE), list[BoundRank]):
            session = self._sessions[rank.condition] = BoundSession(rank)
            if rank.pid and rank.process() is None:
                self._unbind(session, LEFT_UNSEEN)
        self.update_chips()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in (self._unkillable, self._exits, self._stopped):
                    tasks.create_task(part.run())
        finally:
            self._batches.send_all()
            self._answers.send_all()
            for inspection in self._inspections:
                inspection.cancel()
            for session in self._sessions.values():
                self._exits.forget(session)
            self._sessions.clear()

    # A rank's requests.

    def _bind(self, client: LocalClient, message: BindRequest) -> BindReply | None:
        rank = read_rank(client, message)
        if message.explicit is not None:
            return self._open_session(client, rank, message)
        if not (rank.pid and (message.devices or message.logic_ids)):
            taken_as_named = msgspec.structs.replace(message, explicit=bool(message.devices))
            reply = self._open_session(client, rank, taken_as_named)
            if not (reply.doubt or self._session_of(client).rank.devices):
                reply.doubt = UNTIL_OPENED  # an older rank expects a warning if it has no chip
            return reply
        inspection = self._loop.create_task(self._bind_older(client, rank, message))
        self._inspections.add(inspection)
        inspection.add_done_callback(self._inspections.discard)
        return None

    async def _bind_older(self, client: LocalClient, rank: BoundRank, message: BindRequest) -> None:
        """Bind a rank of an older release, whose request must first be completed from /proc."""
        try:
            async with asyncio.timeout(INSPECTION_S):
                message = await asyncio.to_thread(inspect_older_rank, message, rank.pid)
        except TimeoutError:
            log.warning("cannot tell which chips process %d can open: /proc is slow", rank.pid)
            message = msgspec.structs.replace(message, explicit=bool(message.devices))
        if client.open:
            request = messages.Envelope.wrap(message)
            client.answer(request, lambda *_: self._open_session(client, rank, message))

    def _open_session(
        self, client: LocalClient, rank: BoundRank, request: BindRequest
    ) -> BindReply:
        self._check_owner(rank.job, rank.user)
        session = self._sessions.get(rank.condition)
        if session and not session.rank.is_same_as(rank):
            self._batches.send_all()
            self._unbind(session, "it was bound afresh")
            session = None
        self._listeners[client] = rank.job
        role = rank.rank, rank.recovers
        is_new = session is None or (session.rank.rank, session.rank.recovers) != role
        session = self._sessions[rank.condition] = session or BoundSession(rank)
        if session.rank.rank != rank.rank:
            # A standby keeps its own chips, whichever were assigned to the rank that it takes.
            request = msgspec.structs.replace(request, devices=session.rank.devices)
            for tell in self.on_takeover:
                tell(session.rank, rank.rank or 0)
        session.rank = replace(session.rank, rank=rank.rank, recovers=rank.recovers)
        session.client, session.request = client, request
        self._update_rank(session, is_new=is_new)
        self._update_unbound()
        self._exits.watch(session)
        self._tell_open_faults(client, rank.job)
        self.signaller.rank_bound(client, rank, None if self.settings.observe else request.signal)
        reply = BindReply(self._explain(client, request).doubt, bool(rank.pid))
        reply.recovers, reply.batches = bool(rank.recovers) or UNSET, request.batches or UNSET
        return reply

    def _explain(self, client: LocalClient, request: BindRequest) -> messages.ExplainReply:
        """Say how a rank would be bound before it opens a chip, and change nothing."""
        rank, chips = read_rank(client, request), self.list_chips()
        self._check_owner(rank.job, rank.user)
        choice = choose_chips(request, self.bindings, chips)
        obstacle = self.holders.obstacle if rank.pid else "the agent cannot see this process"
        doubt = binding_warning(choice, obstacle, self.bus.node, chips)
        return messages.ExplainReply(choice.devices, choice.why, doubt, obstacle)

    def update_chips(self) -> None:
        """Bring all bindings up to date with the node's chips, and the processes that hold them."""
        for session in self._sessions.values():
            self._update_rank(session)
        self._update_unbound()

    def _update_rank(self, session: BoundSession, *, is_new: bool = False) -> None:
        """Give a rank the chips that its user named, else those that it holds, else its hint."""
        old, request = session.rank, session.request
        held = self.holders.below((old.pid, old.started))
        explicit = bool(request.explicit) if request else old.explicit
        opened, devices = not explicit and (old.opened or bool(held)), old.devices
        if opened:
            devices = tuple(sorted({device for device, _ in held}))
        elif request:
            devices = choose_chips(request, self.bindings, self.list_chips()).devices
        rank = session.rank = replace(old, devices=devices, explicit=explicit, opened=opened)
        if is_new or set(devices) != set(old.devices):
            payload = ranks.Binding(devices=devices, pid=rank.pid or None, recovers=rank.recovers)
            self.conditions.publish(rank.draft(ranks.RANK_BOUND, payload), user=rank.user)
        self.spool.remember(_NOTE + rank.condition, asdict(rank))
        self.bindings.set(rank.condition, rank.bindings(held))

    def _update_unbound(self) -> None:
        """Tell the bindings which holders belong to no rank."""
        bound = {(session.rank.pid, session.rank.started) for session in self._sessions.values()}
        self.bindings.set_unbound(
            (device, holder)
            for device, holder in self.holders
            if bound.isdisjoint(holder.lineage) and not holder.ending
        )

    def _listen(self, client: LocalClient, message: ListenRequest) -> messages.ListenReply:
        """Send a job's hits to a guard too, whose wrapper holds the binding."""
        job = checked_name(message.job, "a job's name")
        self._check_owner(job, client.user)
        self._listeners[client] = job
        self._tell_open_faults(client, job)
        return messages.ListenReply(message.batches or UNSET)

    def _check_owner(self, job: str, user: str) -> None:
        """Refuse another user's job. The broker checks this too, but it may be away."""
        owners = {each.owner for each in self.bindings if each.job == job}
        owners |= {each.rank.user for each in self._sessions.values() if each.rank.job == job}
        if owners - {None, user}:
            raise NotPermitted(f"the job {job!r} belongs to another user")

    def _session_of(self, client: LocalClient) -> BoundSession:
        session = self._sessions.of(client.user, client.instance)
        if session is None:
            raise InvalidInput("this client is not a bound rank")
        return session

    def _reply_now(self, client: LocalClient, request: messages.BaseRequest) -> None:
        """Reply ahead of the spool's write: a dying rank waits for this reply."""
        client.send(messages.reply(request.required_id()))
        client.flush()

    def _report(self, client: LocalClient, message: ReportRequest) -> None:
        session, kind = self._session_of(client), _FINAL_REPORTS.get(message.name)
        if kind is None:
            raise InvalidInput(f"a rank's last report is one of {', '.join(_FINAL_REPORTS)}")
        self._publish_final_report(session, kind, _reason(message), message.cause)
        self._reply_now(client, message)

    def _publish_final_report(
        self, session: BoundSession, kind: Kind[Note], reason: str, cause: str | None
    ) -> None:
        """Publish a rank's final report, and tell its local peers if it has failed."""
        # Only one is allowed, since it travels with the agent's own events, ahead of all others.
        if not session.has_reported:
            draft = session.rank.draft(kind, Note(reason=reason), cause)
            self._publish_for(session, draft, partial(self._on_final_report, session))
            session.has_reported = True

    def _publish_for(
        self, session: BoundSession, draft: Draft, then: Callable[[Event], None] = lambda _: None
    ) -> None:
        """Publish for a rank, in a batch if its job is large, and call `then` with the event."""
        user = session.rank.user
        if session.batches:
            unsent, _ = wire.from_draft(draft, "unsent", None, 0)  # a bad one is refused alone
            if draft.name in rules.FAILURES and draft.cause and not session.abort_cause:
                # Not only with the batch: its launcher kills the other ranks as soon as it exits.
                unsent = unsent.model_copy(update={"role": Role.LOCAL.value, "owner": user})
                self._stopped.mark_aborting(unsent, draft.cause)
            report = PendingReport(session, draft, then)
            self._batches.add(report, user, self._sessions.count_ranks(draft, user))
        else:
            then(self.spool.publish(draft, user=user))

    def _on_final_report(self, session: BoundSession, event: Event) -> None:
        session.final_report = event.id
        if event.name in rules.FAILURES and event.ranks[:1] == session.rank.ranks:  # once a batch
            self._stopped.mark_aborting(event, event.cause or event.id)
            if event.cause is None:  # news to its peers, and those on this node need no broker
                self._send_hit(event, [each for each in self._listeners if each != session.client])
        if session.leaving:
            self._unbind(session, session.leaving)

    def _report_exit(self, session: BoundSession) -> None:
        """Report and unbind a rank whose process has ended without leaving."""
        if cause := session.abort_cause:
            self._publish_final_report(session, _ABORTED, "ended with its job", cause)
        else:
            self._publish_final_report(session, _DEAD, "it ended without a word", None)
        self._unbind(session, "its process ended")

    def _leave(self, client: LocalClient, message: LeaveRequest) -> None:
        session, reason = self._session_of(client), _reason(message)
        if message.stuck and session.rank.pid:
            self._unkillable.examine(session.rank.pid, session.rank.job, session.rank.devices)
        self._reply_now(client, message)
        self._unbind(session, reason)

    def _unbind(self, session: BoundSession, reason: str) -> None:
        rank = session.rank
        if not self._sessions.has(session):
            return
        if session.has_reported and session.final_report is None:
            session.leaving = session.leaving or reason  # its report must come first in the log
            return
        del self._sessions[rank.condition]
        self._exits.forget(session)
        if session.client:
            self.client_left(session.client)
        draft = rank.draft(ranks.RANK_LEFT, Note(reason=reason), session.final_report)
        self.conditions.publish(draft, user=rank.user)
        self.spool.remember(_NOTE + rank.condition, None)
        if session.final_report:  # its processes are about to end, and are nobody's news
            for _, holder in self.holders.below((rank.pid, rank.started)):
                holder.ending = True
        self.bindings.set(rank.condition, ())
        self._update_unbound()
        self.conditions.reconcile_soon()  # it may have been slow, or coordinating a recovery

    # What the other parts of the agent ask or tell.

    def client_left(self, client: LocalClient) -> None:
        self.signaller.client_left(client)
        if self._listeners.pop(client, None) is not None:
            self.conditions.reconcile_soon()  # it may have been slow

    def event_refused(self, event: Event, error: Rejected) -> None:
        """Undo a binding that the broker has refused, and tell the rank why."""
        session = self._sessions.get(event.condition or "")
        if session and ranks.RANK_BOUND.matches(event):
            if session.client:
                session.client.send(messages.Unbound(str(error)))
            self._unbind(session, "it was refused")

    def close_stray(self, event: Event) -> Draft | None:
        """Close a RANK_BOUND that this agent published for a rank that it no longer knows.

        Likewise close a JOB_RECOVERING whose coordinator has gone, so that another takes over,
        and a RANK_SLOW whose rank has.
        """
        if stragglers.RANK_SLOW.matches(event):
            if event.role != Role.LOCAL or self._is_still_running(event):
                return None
            return stragglers.RANK_SLOW_ENDED.closing(event, Note(reason="its process has ended"))
        if stated := recovery.JOB_RECOVERING.read(event):
            instance = str(event.condition).removeprefix(recovery.CONDITION_PREFIX).split("/")[0]
            gone = self._sessions.of(event.user, instance) is None
            end = recovery.RecoveryEnd(
                reason="its coordinator is gone", generation=stated.generation
            )
            closing = recovery.RECOVERY_SUPERSEDED.closing(event, end)
            payload = with_launches(closing.payload, launches_of(event))
            return replace(closing, payload=payload) if gone and event.role == Role.LOCAL else None
        ours = event.role == Role.LOCAL and event.client == self.bus.connection.name
        if not (ours and ranks.RANK_BOUND.matches(event)):
            return None
        return ranks.RANK_LEFT.closing(event, Note(reason="its agent does not know it"))

    def _is_still_running(self, slow: Event) -> bool:
        """Whether the guard that opened a RANK_SLOW is bound, or listens under a bound wrapper."""
        instance = str(slow.condition).removeprefix(stragglers.CONDITION_PREFIX)
        if self._sessions.of(slow.user, instance):
            return True
        listens = any(it.user == slow.user and it.instance == instance for it in self._listeners)
        wrappers = (session.rank for session in self._sessions.hit_by(slow))
        return listens and any(each.ranks in ((), slow.ranks) for each in wrappers)

    def amend_post(self, client: LocalClient, event: Event) -> Event:
        """Give an event that a rank or its child posts the job and attempt of that rank.

        An MPI library knows its job only by a name of its own, such as "kvs_123_0".
        """
        bound = (session.rank for session in self._sessions.values())
        theirs = {(rank.pid, rank.started): rank for rank in bound if rank.user == client.user}
        for process in processes.lineage(client.pid) if theirs else ():
            if rank := theirs.get((process.pid, process.started)):
                names: dict[str, object] = {"job": rank.job, "attempt": rank.attempt}
                if event.name.upper() in rules.FAILURES:
                    names["payload"] = with_launches(event.payload, [rank.launch])
                return event.model_copy(update={**names, "ranks": event.ranks or rank.ranks})
        return event

    # Telling ranks of faults and failures.

    def tell_of_fault(self, fault: Event) -> None:
        """Send a fault to its job's local ranks now, ahead of the spool's write and the broker."""
        for client in self._send_hit(fault, self._listeners):
            client.flush()
        if rules.ending_for(fault):
            self._stopped.mark_aborting(fault, fault.id)

    def _tell_open_faults(self, client: LocalClient, job: str) -> None:
        for fault in self.reporter.hitting(job):
            self._send_hit(fault, [client])

    def _send_hit(self, event: Event, clients: Iterable[LocalClient]) -> list[LocalClient]:
        """Send an event to those of the clients that run its job, and return those in a hurry.

        A wrapper whose command has been signalled is in none.
        """
        in_job = (each for each in clients if self._listeners.get(each) == event.job)
        told = [each for each in in_job if event.owner in (None, each.user)]
        signalled = self.signaller.signal_for(event, told)
        message = messages.RankHit(wire.encode(event))
        for client in told:
            own = self._is_own_fault(event, client)
            client.send(msgspec.structs.replace(message, own=True) if own else message)
        return [each for each in told if each not in signalled]

    def _is_own_fault(self, event: Event, client: LocalClient) -> bool:
        """Whether a fault hits the chips of a rank that recovers, which must then leave them."""
        session = self._sessions.of(client.user, client.instance)
        if not (session and session.rank.recovers and (problem := read_problem(event))):
            return False
        rank = session.rank
        if problem.device is None:
            return problem.is_of_whole_node or not event.ranks or rank.rank in event.ranks
        return problem.device in rank.devices if rank.devices else rank.rank in event.ranks


def _reason(message: ReportRequest | LeaveRequest) -> str:
    return (message.reason or "")[:_REASON_CHARS]

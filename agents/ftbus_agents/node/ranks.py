"""Binds running ranks to their chips, tells them of this node's faults, and speaks for the dead."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import time
from dataclasses import asdict, dataclass, field

from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.catalog.kind import MPI_SPACE
from ftbus.events.event import Draft, Event, Role
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import BindReply, BindRequest, LeaveRequest, ListenRequest, ReportRequest
from ftbus.workload import processes, rules
from ftbus_agents.node.boundrank import Rank, doubt_about, read_rank
from ftbus_agents.node.conditions import condition_name
from ftbus_agents.node.node import Node
from ftbus_agents.node.socket import LocalClient
from ftbus_agents.node.unkillable import Unkillable

log = logging.getLogger(__name__)

_NOTE = "rank/"
_REPORTS = {
    kind.name: kind
    for kind in (
        ranks.FTB_MPI_PROCS_ABORTED,
        ranks.FTB_MPI_PROCS_DEAD,
        ranks.FTB_MPI_PROCS_CKPTED,
        ranks.FTB_MPI_PROCS_CKPT_FAIL,
    )
}
_HANGS = f"space={MPI_SPACE},name={ranks.ROLL_CALLED.name}|{ranks.RANKS_HUNG.name}"
_LOOK_S = 0.25
_LAST_WORDS_S = 0.02  # a goodbye may still be on its way when its process has gone
_RETURN_S = 15.0  # a rank that has lost its agent is back within this time
_STALL_S = 4.0
_ANSWER_S = 5.0
_REASON_CHARS = 1000


@dataclass(eq=False, slots=True)
class _Bound:
    rank: Rank
    client: LocalClient | None = None  # None: adopted, and not yet back
    request: BindRequest | None = None
    answered: float = -math.inf  # when the agent last answered a roll call for it
    seen: float = field(default_factory=time.monotonic)
    last_report: str | None = None
    doom: str | None = None  # the event that its attempt is aborting for
    pidfd: int | None = None


class Ranks:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._unkillable = Unkillable(node)
        self._bound: dict[str, _Bound] = {}  # by condition
        self._listeners: dict[LocalClient, str] = {}  # and their jobs
        self._awake_at = time.monotonic()
        self._deaf_until = 0.0
        node.socket.handlers.update(
            {
                BindRequest: self._bind,
                ListenRequest: self._listen,
                ReportRequest: self._report,
                LeaveRequest: self._leave,
            }
        )
        node.socket.on_departure.append(self._departed)
        node.chips.faults.on_hit.append(self._push)
        node.chips.on_inventory.append(self._bind_chipless)
        node.spool.on_refused.append(self._on_refused)
        node.relay.amend_post = self._amend_post
        node.conditions.close_strays(ranks.RANK_BOUND, self._close_stray)
        for saved in node.spool.recall_all(_NOTE):
            self._adopt(Rank(**{**saved, "devices": tuple(saved["devices"])}))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._node.follow(_HANGS, self._hear_of_hang, within_s=_RETURN_S))
                tasks.create_task(self._unkillable.run())
                while True:
                    self._note_time()
                    for bound in list(self._bound.values()):
                        self._check(bound)
                    await asyncio.sleep(_LOOK_S)
        finally:
            for bound in self._bound.values():
                self._stop_watching(bound)
            self._bound.clear()

    def _adopt(self, rank: Rank) -> None:
        bound = self._bound[rank.condition] = _Bound(rank)
        if rank.pid and rank.process() is None:
            self._unbind(bound, "it left while its agent was away")
        else:
            self._node.bindings.set(rank.condition, rank.seats())

    def _bind(self, client: LocalClient, message: BindRequest) -> BindReply:
        rank = read_rank(self._node, client, message)
        self._check_owner(rank.job, rank.user)
        bound = self._bound.get(rank.condition)
        if bound and bound.rank != rank:
            self._unbind(bound, "it was bound afresh")
            bound = None
        self._listeners[client] = rank.job
        if bound is None:
            bound = self._bound[rank.condition] = _Bound(rank)
            payload = ranks.Binding(devices=rank.devices, pid=rank.pid or None)
            self._node.conditions.publish(rank.draft(ranks.RANK_BOUND, payload), user=rank.user)
            self._node.spool.remember(_NOTE + rank.condition, asdict(rank))
            self._node.bindings.set(rank.condition, rank.seats())
        bound.client, bound.request = client, message
        self._watch(bound)
        self._tell_open_faults(client, rank.job)
        return BindReply(doubt_about(self._node, rank), bool(rank.pid))

    def _bind_chipless(self) -> None:
        """A rank may have come before the driver had named its chip."""
        for bound in list(self._bound.values()):
            if not bound.rank.devices and bound.client and bound.client.open and bound.request:
                bound.request.id = 0  # no request has this id, so the rank ignores the reply
                again = messages.Envelope.wrap(bound.request)
                self._node.socket.answer(bound.client, again, self._bind)

    def _listen(self, client: LocalClient, message: ListenRequest) -> messages.ListenReply:
        """For a guard whose wrapper holds the binding."""
        job = checked_name(message.job, "a job's name")
        self._check_owner(job, client.user)
        self._listeners[client] = job
        self._tell_open_faults(client, job)
        return messages.ListenReply()

    def _check_owner(self, job: str, user: str) -> None:
        """The broker checks this too, but it may be away."""
        owners = {seat.owner for seat in self._node.bindings if seat.job == job}
        owners |= {each.rank.user for each in self._bound.values() if each.rank.job == job}
        if owners - {None, user}:
            raise NotPermitted(f"the job {job!r} belongs to another user")

    def _of(self, client: LocalClient) -> _Bound:
        bound = self._bound.get(condition_name("rank", client.user, client.instance))
        if bound is None:
            raise InvalidInput("this client is not a bound rank")
        return bound

    def _release(self, client: LocalClient, request: messages.Request) -> None:
        """Reply ahead of the spool's write: a dying rank waits for nothing else."""
        self._node.socket.send(client, messages.reply(request.required_id()))
        self._node.socket.flush()

    def _report(self, client: LocalClient, message: ReportRequest) -> None:
        bound, kind = self._of(client), _REPORTS.get(message.name)
        if kind is None:
            raise InvalidInput(f"a rank's last report is one of {', '.join(_REPORTS)}")
        self._say_last(bound, kind, _reason(message), message.cause)
        self._release(client, message)

    def _say_last(self, bound: _Bound, kind: Kind[Note], reason: str, cause: str | None) -> None:
        # Only one, since these travel with the agent's own events, ahead of all others.
        if bound.last_report is not None:
            return
        draft = bound.rank.draft(kind, Note(reason=reason), cause)
        event = self._node.spool.publish(draft, user=bound.rank.user)
        bound.last_report = event.id
        if kind.name in rules.FAILURES:
            self._doom(event, cause or event.id)
            if cause is None:  # news to its peers, and those on this node need no broker for it
                self._send([each for each in self._audience(event) if each != bound.client], event)

    def _leave(self, client: LocalClient, message: LeaveRequest) -> None:
        bound, reason = self._of(client), _reason(message)
        if message.stuck and bound.rank.pid:
            self._unkillable.examine(bound.rank.pid, bound.rank.job, bound.rank.devices)
        self._release(client, message)
        self._unbind(bound, reason)

    def _unbind(self, bound: _Bound, reason: str) -> None:
        rank = bound.rank
        del self._bound[rank.condition]
        self._stop_watching(bound)
        if bound.client:
            self._listeners.pop(bound.client, None)
        draft = rank.draft(ranks.RANK_LEFT, Note(reason=reason), bound.last_report)
        self._node.conditions.publish(draft, user=rank.user)
        self._node.spool.remember(_NOTE + rank.condition, None)
        self._node.bindings.set(rank.condition, ())

    def _departed(self, client: LocalClient) -> None:
        self._listeners.pop(client, None)

    def _on_refused(self, event: Event, error: Rejected) -> None:
        if ranks.RANK_BOUND.matches(event) and (bound := self._bound.get(event.condition or "")):
            if bound.client:
                self._node.socket.send(bound.client, messages.Unbound(str(error)))
            self._unbind(bound, "it was refused")

    def _close_stray(self, event: Event) -> Draft | None:
        if event.role != Role.LOCAL or event.client != self._node.connection.name:
            return None
        return ranks.RANK_LEFT.closing(event, Note(reason="its agent does not know it"))

    def _push(self, fault: Event) -> None:
        self._send(self._audience(fault), fault)
        self._node.socket.flush()
        if rules.ending_for(fault):
            self._doom(fault, fault.id)

    def _tell_open_faults(self, client: LocalClient, job: str) -> None:
        for fault in self._node.chips.faults.hitting(job):
            self._send([client], fault)

    def _send(self, clients: list[LocalClient], event: Event) -> None:
        message = messages.RankHit(wire.encode(event))
        for client in clients:
            if event.owner in (None, client.user):
                self._node.socket.send(client, message)

    def _audience(self, event: Event) -> list[LocalClient]:
        return [client for client, job in self._listeners.items() if job == event.job]

    def _hit_by(self, event: Event) -> list[_Bound]:
        return [
            bound
            for bound in self._bound.values()
            if bound.rank.job == event.job
            and event.owner in (None, bound.rank.user)
            and (event.role != Role.LOCAL or bound.rank.attempt or not event.attempt)
            and rules.covers(event.attempt, bound.rank.attempt)
        ]

    def _doom(self, event: Event, cause: str) -> None:
        """The attempt is aborting. A stopped guard cannot, and launchers wait long for it."""
        for bound in self._hit_by(event):
            rank = bound.rank
            if not (rank.observe or self._node.settings.observe):
                bound.doom = cause
                if (process := rank.process()) and process.state == "T":  # "t" is a debugger's
                    log.info("killing the stopped process %d of %s", rank.pid, rank.job)
                    processes.send(rank.pid, signal.SIGKILL)

    def _answer_for_the_stopped(self, call: Event) -> None:
        for bound in self._hit_by(call):
            process = bound.rank.process()
            if process and process.stopped and time.monotonic() > bound.answered + _ANSWER_S:
                bound.answered = time.monotonic()
                answer = bound.rank.draft(ranks.ROLL_ANSWERED, ranks.Pulse(stopped=True), call.id)
                self._node.spool.publish(answer, user=bound.rank.user)

    def _hear_of_hang(self, event: Event) -> None:
        if event.role == Role.PUBLISHER:
            return
        if ranks.ROLL_CALLED.matches(event):
            self._answer_for_the_stopped(event)
        else:
            self._doom(event, event.id)

    def _watch(self, bound: _Bound) -> None:
        """Where the kernel can, hear of the process's end at once. `run` finds it otherwise."""
        if bound.pidfd is None and bound.rank.pid:
            with contextlib.suppress(OSError):
                bound.pidfd = os.pidfd_open(bound.rank.pid)
                self._loop.add_reader(bound.pidfd, self._on_exit, bound)

    def _stop_watching(self, bound: _Bound) -> None:
        if bound.pidfd is not None:
            self._loop.remove_reader(bound.pidfd)
            os.close(bound.pidfd)
            bound.pidfd = None

    def _note_time(self) -> None:
        now = time.monotonic()
        if now - self._awake_at > _STALL_S:
            # Ranks give up on an agent that is stopped, and finish without a goodbye.
            self._deaf_until = now + _RETURN_S
        self._awake_at = now

    def _check(self, bound: _Bound) -> None:
        if bound.rank.pid:
            if bound.pidfd is None and bound.rank.process() is None:
                self._on_exit(bound)
        elif bound.client and bound.client.open:
            bound.seen = time.monotonic()
        elif time.monotonic() - bound.seen > _RETURN_S:
            self._unbind(bound, "its connection closed")

    def _on_exit(self, bound: _Bound) -> None:
        self._stop_watching(bound)
        self._loop.call_later(_LAST_WORDS_S, self._bury, bound)

    def _bury(self, bound: _Bound) -> None:
        if self._bound.get(bound.rank.condition) is not bound:
            return
        self._note_time()
        if bound.client is None or time.monotonic() < self._deaf_until:
            self._unbind(bound, "it left while its agent was away")
            return
        if bound.doom:
            self._say_last(bound, ranks.FTB_MPI_PROCS_ABORTED, "ended with its job", bound.doom)
        else:
            self._say_last(bound, ranks.FTB_MPI_PROCS_DEAD, "it ended without a word", None)
        self._unbind(bound, "its process ended")

    def _amend_post(self, client: LocalClient, event: Event) -> Event:
        """An MPI library knows its job only by a name of its own."""
        theirs = {
            (each.rank.pid, each.rank.started): each.rank
            for each in self._bound.values()
            if each.rank.user == client.user
        }
        for process in processes.lineage(client.pid) if theirs else ():
            if rank := theirs.get((process.pid, process.started)):
                named = event.ranks or rank.ranks
                amended = {"job": rank.job, "attempt": rank.attempt, "ranks": named}
                return event.model_copy(update=amended)
        return event


def _reason(message: ReportRequest | LeaveRequest) -> str:
    return (message.reason or "")[:_REASON_CHARS]

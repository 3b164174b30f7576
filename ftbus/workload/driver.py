"""Connects a rank's state machine to the bus. The guard and `ftbus run` share this part."""

import asyncio
import contextlib
import math
import os
from abc import abstractmethod

from ftbus.errors import BusError
from ftbus.events.catalog.bus import AUTOMATION_PAUSED
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus.workload import launchers, machine, rules
from ftbus.workload.hangs import HangDetector, StepSource
from ftbus.workload.identity import Identity
from ftbus.workload.launch import GENERATION, Options
from ftbus.workload.nesting import GuardAttached, IncidentHandled, IncidentPassedUp, WrapperChannel
from ftbus.workload.peers import PeerProtocol
from ftbus.workload.session import RankSession

_CHECK_S = 5.0


class RankDriver(StepSource):
    """Feeds one rank's machine with inputs, and carries out its effects. It decides nothing.

    Effects on the bus are carried out here. A subclass carries out those on the program, which is
    another thread for the guard, and a child process for the wrapper.
    """

    is_wrapper = False

    def __init__(self, identity: Identity, options: Options, can_checkpoint: bool) -> None:
        self.session = RankSession(identity, options)
        self._machine = machine.RankMachine()
        self._can_checkpoint = can_checkpoint
        self._signal_sent = False  # the wrapper sets this
        self._peers = PeerProtocol(self.session)
        self._hangs = HangDetector(self.session, self._peers, self)
        self._above = WrapperChannel(identity)
        self._wrapper_recovers = self._above.same_rank and GENERATION in os.environ
        self._report: asyncio.Task[None] | None = None
        self._exits: asyncio.Queue[rules.Ending] = asyncio.Queue()  # only ever one
        self._peer_loss_delay_s: float | None = None  # found out at the first such loss
        self.session.listeners.append(self._on_event)

    @abstractmethod
    def _can_consult(self) -> bool:
        """Whether there is anyone to ask before an alarm takes effect."""

    @abstractmethod
    async def _is_handled(self, alarm: rules.Alarm) -> bool:
        """Ask the program about an alarm, and return whether it chose to run on."""

    @abstractmethod
    def _act_on_program(self, effect: machine.RankEffect) -> None:
        """Carry out RequestRedo, RequestCheckpoint or KillCommand, where it applies."""

    def _recovers(self) -> bool:
        """Whether failures are left to `ftbus run --recover`, which may be this process."""
        return self._wrapper_recovers

    def _recover(self, alarm: rules.Alarm) -> None:
        self._above.send(IncidentPassedUp(alarm.incident))

    async def _open(self) -> None:
        """Attach to the wrapper above, begin to bind, and start the hang timer."""
        decides = self.is_wrapper or self._can_consult()
        self._above.send(GuardAttached(decides, self._above.same_rank))
        await self.session.open()
        if not self.session.identity.inherited:
            self.session.spawn(self._peers.follow_errors())
        if timeout_s := self.session.options.hang_timeout:
            self.session.spawn(self._hangs.run(timeout_s, self._feed))

    async def _wait_for_end(self) -> rules.Ending:
        """Return the rank's ending, once its last report is out and the wrapper above knows."""
        ending = await self._exits.get()
        await self._wait_for_report()
        if self._machine.state is not machine.FINISHED:
            self._above.send(rules.Ending(ending.status, ending.reason, ending.cause))
        return ending

    def _on_event(self, event: Event) -> None:
        """Pass on what an event means, unless it is for an elastic launcher to deal with."""
        given = rules.interpret(event)
        if given and self._is_left_behind(event, given):
            return
        if not (given and rules.is_loss_of_peer(event, self.session.identity, self.is_wrapper)):
            self._feed(given)
            return
        if self._peer_loss_delay_s is None:
            self._peer_loss_delay_s = launchers.peer_loss_delay_s(is_wrapper=self.is_wrapper)
            if self._peer_loss_delay_s == math.inf:
                self.session.note(f"{given.reason}; that is left to the launcher")
        if self._peer_loss_delay_s == 0:
            self._feed(given)
        # A launcher's end, which names no rank, may come after this round has begun without it.
        elif self._peer_loss_delay_s < math.inf and event.ranks:
            asyncio.get_running_loop().call_later(self._peer_loss_delay_s, self._feed, given)

    def _is_left_behind(self, event: Event, given: rules.Alarm | rules.EvacuationOrder) -> bool:
        """Whether an event of a job that recovers is about a standby, or an earlier process."""
        identity = self.session.identity
        if not (self._wrapper_recovers or self.session.recovers):
            return False
        if isinstance(given, rules.EvacuationOrder):
            return identity.is_standby
        of_standbys = bool(event.ranks) and min(event.ranks) >= (identity.size or 1)
        if of_standbys and identity.rank not in event.ranks:
            return True
        came_later = identity.is_standby or os.environ.get(GENERATION, "0") != "0"
        return came_later and (given.is_recoverable or given.redo) and self.session.is_past(event)

    def _facts(self) -> machine.RankFacts:
        session = self.session
        return machine.RankFacts(
            session.now(), session.identity.size, session.observing, self.is_wrapper,
            self._above.same_rank, self._can_consult(), self._can_checkpoint,
            self._above.terminated, self._signal_sent, self._recovers(),
        )  # fmt: skip

    def _feed(self, given: machine.RankInput | None) -> None:
        """Pass an input to the machine, and start each of its effects without waiting for it."""
        session = self.session
        for effect in self._machine.receive(given, self._facts()) if given else ():
            match effect:
                case machine.PrintLine(text, always):
                    (session.say if always else session.note)(text)
                case machine.StartTimer(delay_s, then):
                    asyncio.get_running_loop().call_later(delay_s, self._feed, then)
                case machine.ConsultProgram(alarm):
                    session.spawn(self._consult(alarm))
                case machine.Recover(alarm):
                    self._recover(alarm)
                case machine.CheckOrder(order):
                    session.spawn(self._check_order(order))
                case machine.AwaitPeers(order):
                    session.spawn(self._await_peers(order))
                case machine.LastReport(kind, reason, cause):
                    self._report = session.spawn(session.report(kind, reason, cause))
                case machine.ExitRank(ending):
                    self._exits.put_nowait(ending)
                case _:
                    self._act_on_program(effect)

    async def _wait_for_report(self) -> None:
        if self._report:
            await asyncio.wait([self._report])

    async def _consult(self, alarm: rules.Alarm) -> None:
        if await self._is_handled(alarm):
            self._above.send(IncidentHandled(alarm.incident))
        else:
            self._feed(machine.AlarmUnhandled(alarm))

    async def _check_order(self, order: Event) -> None:
        """An order stands if the bus answers, it is not withdrawn, and automation is not paused."""
        stands, session = False, self.session
        # The name spares the broker a look at each of the job's bindings, for each of its ranks.
        wanted = f"job={quote(str(order.job))},name={order.name},id={quote(order.id)}"
        if session.connected:
            with contextlib.suppress(TimeoutError, BusError):
                async with (
                    asyncio.timeout(_CHECK_S),
                    session.watch(wanted) as orders,
                    session.watch(f"name={AUTOMATION_PAUSED.name}") as pauses,
                ):
                    stands = bool(orders.open or order.condition is None) and not pauses.open
        self._feed(machine.OrderChecked(stands))

    async def _await_peers(self, order: Event) -> None:
        try:
            await self._wait_for_report()
            await self._peers.wait_all_answered(order)
        finally:
            self._feed(machine.PeersAnswered())

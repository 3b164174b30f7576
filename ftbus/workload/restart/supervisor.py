"""Drives a wrapper's recovery machine: feeds it inputs, and carries out its effects."""

import asyncio
import contextlib
import signal
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ftbus.events.catalog import Kind, node, npu, ranks, recovery
from ftbus.events.catalog.recovery import ParkReport, RecoveryPlan, Resumption
from ftbus.events.event import Event, Role
from ftbus.events.filters import quote
from ftbus.health import Impact, Problem, Remedy, Scope, read_problem
from ftbus.workload import rendezvous, rules
from ftbus.workload.command import WrappedCommand
from ftbus.workload.identity import rank_variables
from ftbus.workload.launch import GENERATION, RecoverySettings
from ftbus.workload.machine import NoCauseHeard, PrintLine, ProgramExited, RankInput
from ftbus.workload.restart import channel, effects, inputs, machine, standby
from ftbus.workload.restart.coordinator import RecoveryCoordinator
from ftbus.workload.restart.planner import RecoveryPlanner
from ftbus.workload.restart.program import ProgramLink
from ftbus.workload.restart.starter import ProcessStarter
from ftbus.workload.session import RankSession

_OUTCOMES: dict[str, Any] = {
    recovery.JOB_RECOVERED.name: "recovered",
    recovery.RECOVERY_ABANDONED.name: "abandoned",
    recovery.RECOVERY_SUPERSEDED.name: "superseded",
}
FOLLOWED: tuple[Kind[Any], ...] = (
    *(recovery.JOB_RECOVERING, recovery.RECOVERY_PLANNED, recovery.SWAP_REQUESTED),
    *(recovery.JOB_RECOVERED, recovery.RECOVERY_ABANDONED, recovery.RECOVERY_SUPERSEDED),
    *(npu.NPU_RECOVERED, node.NODE_RECOVERED),
)
_FIRST_STEP_S = 0.02  # how often the progress file is looked for. No rank waits for this


class WrapperHooks(NamedTuple):
    """What the supervisor needs of the wrapper around it."""

    feed: Callable[[RankInput], None]  # the rank's own machine
    refusal: Callable[[], str | None]  # why no recovery may begin now
    on_process: Callable[[bool], None]  # called with whether the command has a process now


class RecoverySupervisor:
    """Owns a wrapper's recovery machine, and the parts that act for it. It decides nothing."""

    def __init__(
        self,
        session: RankSession,
        command: WrappedCommand,
        settings: RecoverySettings,
        hooks: WrapperHooks,
    ) -> None:
        assert command.servers and command.recovery_socket
        identity = session.identity
        self._size = size = identity.size or 1
        self.machine = machine.RecoveryMachine(
            identity.rank or 0, size, settings.timeout_s, settings.most_stalls
        )
        self.starter = ProcessStarter(command, command.servers, session.say)
        self._session, self._command, self._settings, self._hooks = (
            session,
            command,
            settings,
            hooks,
        )
        self._coordinator = RecoveryCoordinator(session, size, lambda: self.machine.generation)
        self._program = ProgramLink(command.recovery_socket, self.feed)
        self._inputs: deque[inputs.RecoveryInput] = deque()
        self.last_fault: rules.Ending | None = None  # of any of the job's chips
        self._incidents: set[str] = set()
        self._homes: dict[int, str] = {}  # the present node of each rank that has moved
        self._stopped = False
        self._opening: Event | None = None  # the JOB_RECOVERING that the machine is taking
        self._starting: asyncio.Task[None] | None = None  # until the process's first step
        self._claiming: asyncio.Task[None] | None = None
        self._standing_by: asyncio.Task[None] | None = None
        self._following = not self.machine.is_standby  # an exit is that of the present process
        self._host: str | None = None
        self._port: socket.socket | None = None  # reserved for this generation's rendezvous
        self._reached: int | None = None  # the highest number that the progress file has held
        self._counts_steps = False  # the program has touched that file
        session.listeners.append(self._on_event)

    def dismiss(self, ending: rules.Ending) -> None:
        """Recover from nothing more. A rank with no program at work ends so now."""
        self.feed(inputs.Dismissed(ending))

    async def begin(self) -> None:
        """Prepare for failures. The rank is bound, and its agent supports recovery."""
        session = self._session
        session.spawn(self.starter.preload())
        for kind in (*FOLLOWED, recovery.RANK_PARKED):
            kind.payload.model_rebuild()  # or its validator is built while the job waits
        first = self.machine.rank == 0
        if first:
            self._host = rendezvous.own_host(self._command.variables, first)
        elif self.machine.is_standby:
            await self.starter.end(at_once=True)  # its first process is never let begin
            self._standing_by = session.spawn(self._stand_by())
            self._host = await asyncio.to_thread(
                rendezvous.own_host, self._command.variables, first
            )

    @property
    def at_work(self) -> bool:
        """Whether the program should be making steps."""
        return self.machine.state in (machine.WORKING, machine.OFF)

    @property
    def has_program(self) -> bool:
        """Whether a program runs as the rank, and so answers for itself to a signal."""
        return self.machine.has_program

    @property
    def takes_failures(self) -> bool:
        return self.machine.state is not machine.OFF

    async def leave(self, ending: rules.Ending) -> None:
        self._stopped = True
        for task in filter(None, (self._starting, self._claiming, self._standing_by)):
            task.cancel()
        opened = self.machine.opened
        await self._coordinator.leave(ending, opened.id if opened else None)

    async def _stand_by(self) -> None:
        reason = await standby.wait_until_needless(
            self._session,
            self._settings.timeout_s,
            lambda: self.machine.state is machine.WORKING,
            lambda: self.feed(inputs.JobRecoversInPlace()),
        )
        self.feed(inputs.Dismissed(ProgramExited(0, reason)))

    # Inputs.

    def on_exit(self, exited: ProgramExited, final: bool) -> None:
        """Take the command's exit. `final` says that it is no failure to recover from."""
        self._program.read()
        if self._following:
            self._following = False
            self._hooks.on_process(False)
            if not self.takes_failures:
                self._hooks.feed(exited)
            else:
                self.feed(inputs.ProgramFinished(exited) if final else exited)

    def on_alarm(self, alarm: rules.Alarm) -> None:
        """Take an alarm that would have ended the rank."""
        event, ending = alarm.event, alarm.ending
        assert ending is not None
        if problem := read_problem(event):
            # A fault that the job has left behind is restated for as long as it lasts.
            if self._session.is_own_fault(event) or alarm.incident not in self._incidents:
                self._incidents.add(alarm.incident)
                self.last_fault = ending
                self._on_problem(problem, ending)
        elif ranks.RANKS_HUNG.name == event.name.upper():
            self.feed(inputs.JobFailure("hang", ending, event.ranks))
        else:
            self.feed(inputs.JobFailure("unreachable", ending, event.ranks, job_can_cause=False))

    def _on_problem(self, problem: Problem, ending: rules.Ending) -> None:
        event = problem.event
        about = event.ranks or (self.machine.rank,)
        failure = inputs.JobFailure("fault", ending, about, problem.job_can_cause)
        if self._session.is_own_fault(event):
            # Of the faults that end a job, only RestartBusiness often clears by itself.
            may_clear = (problem.scope, problem.remedy) == (Scope.CHIP, Remedy.RESET)
            self.feed(inputs.ChipHit(event.condition or event.id, failure, may_clear))
        else:
            self.feed(failure)

    def _on_event(self, event: Event) -> None:
        if not event.seq or event.closes or self.machine.is_standby:
            self._on_hardware_news(event)
        if recovery.SWAP_REQUESTED.matches(event) and not self._session.is_past(event):
            note = recovery.SWAP_REQUESTED.read(event)
            reason = f"{rules.name_ranks(event.ranks)} to move: {note and note.reason}"[:500]
            ending = rules.Ending(rules.PEER_FAILED, reason, event.id)
            self.feed(inputs.JobFailure("swap", ending, event.ranks, job_can_cause=False))
        elif (outcome := _OUTCOMES.get(event.name)) and self._opening:
            if event.key == self._opening.key:
                self.feed(
                    inputs.Closed(self._opening.id, outcome, str(event.payload.get("reason")))
                )
        elif not self._session.is_from_peer(event):
            return  # only the job's own wrappers may say where it is to meet
        elif stated := recovery.JOB_RECOVERING.read(event):
            self._on_opened(event, stated)
        elif plan := recovery.RECOVERY_PLANNED.read(event):
            if self._session.is_past(event):  # its standbys are others, whatever their numbers
                plan = plan.model_copy(update={"standbys": dict.fromkeys(plan.standbys, -1)})
                if self.machine.rank in plan.standbys and not self._is_open(event.cause):
                    self._session.spawn(self._check_rank_taken())
            if self._is_open(event.cause):
                self._homes |= plan.nodes
            self.feed(inputs.Planned(event.cause, plan))

    def _is_open(self, id: str | None) -> bool:
        return self.machine.opened is not None and self.machine.opened.id == id

    async def _check_rank_taken(self) -> None:
        """Look for the rank's other wrapper. The plan may be of an earlier run with this name."""
        session, identity = self._session, self._session.identity
        wanted = f"job={quote(identity.job)},name={ranks.RANK_BOUND.name},rank={self.machine.rank}"
        async with session.watch(wanted) as bound:
            earlier = filter(session.is_past, bound.open.values())
            if any(rules.concerns(each, identity.attempt, identity.launch) for each in earlier):
                self.feed(inputs.RankTaken())

    def is_from_former_holder(self, event: Event) -> bool:
        """Whether a wrapper reports its end from a node that was cut off when its rank moved."""
        kinds = ranks.FTB_MPI_PROCS_ABORTED, ranks.FTB_MPI_PROCS_DEAD
        if event.role != Role.LOCAL or not any(kind.matches(event) for kind in kinds):
            return False
        # Its agent may have merged the report with that of a standby, whose end ends nobody.
        homes = {self._homes.get(rank) for rank in event.ranks if rank < self._size}
        return bool(homes) and homes.isdisjoint({None, event.node})

    def _on_hardware_news(self, event: Event) -> None:
        """Take the end of a fault, and a problem that ends no rank but makes a standby unfit."""
        problem = read_problem(event)
        if npu.NPU_RECOVERED.matches(event) or node.NODE_RECOVERED.matches(event):
            if event.node == self._session.node:
                self.feed(inputs.ChipCleared(event.condition or ""))
        elif self.machine.is_standby and problem and Impact.HOLD <= problem.impact < Impact.ABORT:
            self._on_problem(problem, rules.Ending(rules.HARDWARE_FAULT, problem.summary, event.id))

    def _on_opened(self, event: Event, stated: recovery.RecoveryStart) -> None:
        if stated.generation > self.machine.generation:
            self._opening = event
            self._coordinator.on_opened(event, stated.generation)
            self._release_port()
            mine = self._coordinator.has_opened(event)
            self.feed(inputs.Opened(event.id, stated, event.ranks, event.cause, mine))

    def feed(self, given: inputs.RecoveryInput) -> None:
        """Pass an input to the machine. One that an effect causes waits for the other effects."""
        self._inputs.append(given)
        if len(self._inputs) > 1:
            return
        try:
            while self._inputs and not self._stopped:
                facts = inputs.RecoveryFacts(self._session.now(), self._hooks.refusal())
                for effect in self.machine.receive(self._inputs[0], facts):
                    self._carry_out(effect)
                self._inputs.popleft()
        finally:
            self._inputs.clear()
        if self.machine.in_place and self.machine.rank == 0:
            self._session.bind_as(0 if self._session.identity.size else None, "in-place")

    # Effects.

    def _carry_out(self, effect: effects.RecoveryEffect) -> None:
        session, loop = self._session, asyncio.get_running_loop()
        match effect:
            case PrintLine(text):
                session.say(text)
            case effects.SetTimer(delay_s, then):
                loop.call_later(delay_s, self.feed, then)
            case effects.Claim():
                self._claiming = session.spawn(self._coordinator.claim(effect))
            case effects.Coordinate(opened, last_plan, settled):
                assert self._opening
                most = self._settings.most_stalls
                planner = RecoveryPlanner(
                    opened.recovery, opened.ranks, self._size, last_plan, settled, most
                )
                self._coordinator.lead(self._opening, planner, self.machine.dead)
            case effects.Report(cause, report):
                report = self._completed(report)
                session.publish_with_peers(recovery.RANK_PARKED, report, cause=cause)
            case effects.ReportResumed(cause, generation, step, reason):
                resumption = Resumption(generation=generation, step=step, reason=reason[:500])
                session.publish_with_peers(recovery.RANK_RESUMED, resumption, cause=cause)
            case effects.EndProcess(at_once):
                self._following = False
                self._program.disconnect()
                if self._starting:
                    self._starting.cancel()
                session.spawn(self._end_process(at_once))
            case effects.StartProcess(generation, plan, watched):
                self._starting = session.spawn(self._start_process(generation, plan, watched))
            case effects.DropMemory():
                self._program.drop_memory()
            case effects.TakeRank(rank):
                session.say(f"taking rank {rank}")
                session.bind_as(rank, "in-place" if self.machine.in_place else "restart")
                if self._standing_by:
                    self._standing_by.cancel()
            case effects.EndRank(ending, delay_s):
                loop.call_later(delay_s, self._end_rank, ending)
            case channel.Join():
                self._join(effect)
            case _:
                self._program.send(effect)

    def _end_rank(self, ending: rules.Ending) -> None:
        self._hooks.feed(ending)
        if isinstance(ending, ProgramExited) and self.machine.opened:
            self._hooks.feed(NoCauseHeard())  # the recovery has been its wait for one

    def _completed(self, report: ParkReport) -> ParkReport:
        """Add what the machine does not know: the program's progress, and a port for rank 0."""
        self._read_progress()
        more: dict[str, object] = {"reached": self._reached}
        if (self.machine.rank == 0 or self.machine.is_standby) and report.refusal is None:
            self._port = self._port or rendezvous.reserve_port()
            if self.machine.in_place or self.starter.has_store:
                self._port.listen(socket.SOMAXCONN)
            more |= {"host": self._host, "port": self._port.getsockname()[1]}
        return report.model_copy(update=more)

    def _take_port(self) -> socket.socket | None:
        """Return the reserved socket if this wrapper is rank 0, and else close it."""
        if self.machine.rank != 0:
            self._release_port()
        port, self._port = self._port, None
        return port

    def _release_port(self) -> None:
        if self._port:
            self._port.close()
            self._port = None

    def _join(self, join: channel.Join) -> None:
        if join.port is None:
            self._program.send(join)
            return
        join.host = rendezvous.host_to_dial(self._command.variables, join.host)
        with self._take_port() or contextlib.nullcontext() as listener:
            if listener:
                listener.listen(socket.SOMAXCONN)
            self._program.send(join, listener.fileno() if listener else None)

    def _read_progress(self) -> int | None:
        """Note whether the program shows its steps, and return the number that it shows now."""
        with contextlib.suppress(OSError, ValueError), self._command.progress.open("rb") as file:
            self._counts_steps = True
            step = int(file.read(18))
            # In place, the step of the state counts, and not how many this process has made.
            if not self.machine.in_place:
                self._reached = max(step, self._reached or step)
            return step
        return None

    async def _end_process(self, at_once: bool) -> None:
        self._read_progress()
        gone = await self.starter.end(at_once=at_once)
        self._hooks.on_process(False)
        self._read_progress()
        with contextlib.suppress(OSError):
            self._command.progress.unlink()
        self.feed(inputs.ProcessEnded(stuck=not gone))

    async def _start_process(
        self, generation: int, plan: RecoveryPlan | None, watched: bool
    ) -> None:
        await self.starter.wait_preloaded()
        command, identity = self._command, self._session.identity
        variables = {GENERATION: str(generation)}
        # A guard looks far back for its attempt's failures only if the attempt's name is unique.
        identity = msgspec.structs.replace(identity, attempt_is_unique=False)
        variables |= rank_variables(command.variables, command.identity, identity)
        meeting = (
            rendezvous.changed_variables(command.variables, plan.host, plan.port) if plan else {}
        )
        if plan and not meeting:
            self._release_port()
        listener = self._take_port() if plan else None
        self._following = True
        self._hooks.on_process(True)
        # Shielded, since a process that is half started could not be ended.
        starting = self._session.spawn(self.starter.start(variables | meeting, listener))
        if not await asyncio.shield(starting):
            self.on_exit(ProgramExited(-signal.SIGKILL, "its process cannot be started"), False)
        elif watched:
            while self._counts_steps and not command.progress.exists():
                await asyncio.sleep(_FIRST_STEP_S)
            self.feed(channel.Resumed(self._read_progress()))

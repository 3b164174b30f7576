"""`ftbus run`, which drives the rank's machine from outside the program, once its reaper runs."""

import asyncio
import contextlib
import math
import os
import resource
import signal
import time
from typing import TYPE_CHECKING, NoReturn

from ftbus.errors import BusError
from ftbus.events.catalog import ranks
from ftbus.events.event import Event
from ftbus.wire import messages
from ftbus.workload import machine, processes, rules, trainers
from ftbus.workload.command import WrappedCommand
from ftbus.workload.consent import SignalConsent
from ftbus.workload.driver import RankDriver
from ftbus.workload.launch import TERMINATED_FILE, Options, RecoverySettings, remove_folder
from ftbus.workload.nesting import GuardServer

if TYPE_CHECKING:
    from ftbus.workload.restart.supervisor import RecoverySupervisor

_PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGURG, signal.SIGIO),
    *(signal.SIGABRT, signal.SIGXCPU, signal.SIGPWR, signal.SIGWINCH),
    *(signal.SIGTSTP, signal.SIGCONT, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)),
)
# A command that these end was told to, and is not recovered.
_ENDING = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
_STARTERS_REPLIES = (b"cleared\n", b"uncleared\n", b"following\n", b"unfollowed\n")
_SLOW_AGENT_S = 120.0
_SLOW_BROKER_S = 2.0
_LAUNCHER_S = 0.2
# Once the agent has signalled the command, nothing that the wrapper does is urgent. For this long
# it leaves the processors to the agent, which is still passing the fault on to the other nodes.
_YIELD_S = 0.015
_TRAINERS_S = 0.5


class Wrapper(RankDriver):
    """Supervises one command: passes signals on, hears of its exit, and exits in its place."""

    is_wrapper = True

    def __init__(self, command: WrappedCommand, options: Options) -> None:
        super().__init__(command.identity, options, bool(command.settings.checkpoint_signal))
        self._command = command
        self._settings = command.settings
        self._reaper = command.reaper
        self._witness = command.reaper.wait_forked()
        self._guards = GuardServer(self._on_guards_end, self._review_consent)
        self._exited = False
        self._orphaned = False  # its launcher is gone
        self._signals: set[int] = set()  # those that have come from outside
        self._last_touch = 0  # of the progress file
        self._suspended_at = -math.inf
        self._recovery: RecoverySupervisor | None = None
        self._reaper_gone = False
        self._released = False  # the command has been let begin
        self._consent: SignalConsent | None = None
        # With no grace there is no SIGTERM, and a rank that recovers is not ended by a fault.
        if command.grace_s and not self._settings.recovery:
            with contextlib.suppress(OSError):
                self._consent = SignalConsent()
        self.session.signal_request = self._signal_request

    async def run(self) -> NoReturn:
        """Run the command to its end, and exit this process with the rank's status."""
        session = self.session
        self._take_signals()
        await self._guards.serve(self._command.guards)
        if self._command.servers and self._settings.recovery:
            self._prepare_recovery(self._settings.recovery)
        await self._open()
        tree_gone = asyncio.create_task(self._follow_reaper())
        session.spawn(self._start_command())
        if self._command.launcher:
            session.spawn(self._follow_launcher(self._command.launcher))
        ending = await self._wait_for_end()
        status = ending.status
        self._dismiss_reaper(status)
        if self._recovery:
            await self._recovery.leave(ending)
        if stuck := not await tree_gone:
            session.say("some processes cannot be killed; leaving them")
        # An agent that has the report and will see the exit need not be told that the rank leaves.
        aborted = self._machine.state is machine.ABORTED
        if stuck or not (aborted and session.reported and session.watched):
            await session.leave(_describe(status), hurry=status != 0 and not stuck, stuck=stuck)
        _exit_like(status)

    def _prepare_recovery(self, settings: RecoverySettings) -> None:
        from ftbus.workload.restart import supervisor  # which no other wrapper need carry

        session = self.session
        hooks = supervisor.WrapperHooks(self._feed, self._refusal, self._on_process)
        self._recovery = supervisor.RecoverySupervisor(session, self._command, settings, hooks)
        session.followed += supervisor.FOLLOWED
        if session.identity.is_standby:
            session.recovers = "standby"
        elif session.identity.size or session.identity.rank is None:
            session.recovers = "restart"

    def _dismiss_reaper(self, status: int) -> None:
        """Decide what becomes of the processes that still run, now that the rank has ended."""
        state = self._machine.state
        # A shell dies of a signal at once, while the trainer below it may be saving.
        signalled = self._machine.terminated or self._signals & {-status, status - 128}
        crashed = status and not signalled
        # Unless the command has ended by itself, what runs is what a recovery has started or left.
        replaced = self._recovery and (self._recovery.machine.stuck or not self._exited)
        if state is machine.FINISHED and not (crashed or replaced or self._settings.end_leftovers):
            self._reaper.leave()
        elif state is machine.EVACUATED and not self._exited:
            # A guarded program is on its way out, through its own `finally` blocks.
            asyncio.get_running_loop().call_later(self._command.grace_s, self._reaper.end)
        else:
            self._reaper.end()

    async def _start_command(self) -> None:
        """Let the command begin once the rank is bound, unless the rank has been ended already.

        The agent needs the binding to find the job of whatever the command posts through libftb.
        A recovery needs the broker too, whose answer may come after an early crash of the command.
        """
        try:
            await self.session.wait_bound()
            if self._recovery and self._obstacle_to_recovery() is None:
                with contextlib.suppress(BusError):
                    await self.session.connection.wait_up(_SLOW_BROKER_S)
        finally:
            standby = self.session.identity.is_standby
            if self._machine.state in machine.LIVE and not (self._orphaned or standby):
                self._reaper.release()
                self._released = True
                self._review_consent()
        if self._settings.recovery:
            await self._begin_recovering()

    async def _begin_recovering(self) -> None:
        # The command has not waited for an agent that is slow, as in the launch of a large job.
        if not self.session.bound:
            await self.session.wait_bound(_SLOW_AGENT_S)
            if self._obstacle_to_recovery() is None:
                self.session.say("the agent has answered late; failures are recovered from now on")
        if (obstacle := self._obstacle_to_recovery()) is None and self._recovery:
            await self._recovery.begin()
            return
        self.session.say(f"--recover has no effect: {obstacle}")
        self._stop_recovering(machine.ProgramExited(0, "it cannot stand by"))
        if self._recovery:
            self._recovery.starter.dismiss()

    def _obstacle_to_recovery(self) -> str | None:
        session = self.session
        if session.identity.inherited:
            return "another `ftbus run` above is this same rank"
        if session.recovers is None:
            return "the job's size is not known (set FTBUS_WORLD_SIZE)"
        if session.observing:
            return "the rank only observes"
        if session.agent_recovers:
            return None
        return "this node's agent is too old" if session.bound else "the rank is not bound"

    def _refusal(self) -> str | None:
        """Say why no recovery may begin now, if none may."""
        if self._reaper_gone or self._machine.state not in machine.WORKING:
            return "the rank is ending"
        if self._machine.order:
            return "the job is being evacuated"
        return self._obstacle_to_recovery() if self.session.connected else "the bus is away"

    def _stop_recovering(self, ending: rules.Ending) -> None:
        """Let every failure end the rank from now on. One with no program at work ends so now."""
        if self._recovery:
            self._recovery.dismiss(ending)

    def _signal_request(self) -> messages.SignalRequest | None:
        """Return what each agent that binds the rank needs in order to signal the command first."""
        self._review_consent()
        if self._consent is None:
            return None
        return messages.SignalRequest(
            rules.VERSION, self._consent.descriptor, self._reaper.pid, self._witness,
            self.session.identity.scheduled,
        )  # fmt: skip

    def _feed(self, given: machine.RankInput | None) -> None:
        """Keep the consent withdrawn while the machine takes an input, which may end it.

        If the agent has used it, that came first, though the input may be the command's death.
        """
        if self._consent and (ending := self._consent.withdraw()):
            self._reaper.signalled = True
            time.sleep(_YIELD_S)
            super()._feed(ending)
        super()._feed(given)
        running = self._released and not self._orphaned
        if self._consent and running and self._machine.aborts_at_once(self._facts()):
            self._consent.give()

    def _review_consent(self) -> None:
        """Give or withdraw the consent, after a change that is no input of the machine's."""
        self._feed(None)

    def _on_event(self, event: Event) -> None:
        if self._recovery and self._recovery.is_from_former_holder(event):
            return
        fault = self._recovery.last_fault if self._recovery else None
        if fault and ranks.FTB_MPI_PROCS_ABORTED.matches(event) and event.cause == fault.cause:
            self._feed(fault)  # a rank could not recover from it, so it ends every rank after all
        super()._on_event(event)

    def _recovers(self) -> bool:
        return self._recovery.takes_failures if self._recovery else super()._recovers()

    def _recover(self, alarm: rules.Alarm) -> None:
        if self._recovery:
            self._recovery.on_alarm(alarm)
        else:
            super()._recover(alarm)

    def _on_process(self, exists: bool) -> None:
        self._exited, self._last_touch = not exists, 0

    def _take_signals(self) -> None:
        """Pass signals on to the command. They have been blocked since the reaper was forked."""
        loop = asyncio.get_running_loop()
        for number in _PASSED_ON:
            # Ctrl-Z must stop the wrapper along with its command, or the shell would not return.
            if not (number == signal.SIGTSTP and self._reaper.has_terminal):
                # The command inherits what is ignored here, but may install a handler all the same.
                ignored = signal.getsignal(number) == signal.SIG_IGN
                loop.add_signal_handler(number, self._on_signal, number, ignored)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._reaper.mask)

    def _on_signal(self, number: int, ignored: bool) -> None:
        self._signals.add(number)
        self._reaper.pass_on(number)
        if number == signal.SIGTERM and self._settings.grace_s is not None:
            asyncio.get_running_loop().call_later(self._settings.grace_s, self._reaper.kill)
        if number in (signal.SIGTERM, signal.SIGINT) and not ignored:
            with contextlib.suppress(OSError):
                (self._command.folder / TERMINATED_FILE).touch()
            self._feed(machine.Terminated(f"terminated by {signal.Signals(number).name}"))
        told_to_end = self._machine.terminated or not (
            self._recovery and self._recovery.has_program
        )
        if number in _ENDING and told_to_end and not ignored:
            self._stop_recovering(machine.ProgramExited(-number, _describe(-number)))

    async def _follow_launcher(self, launcher: processes.ProcessInfo) -> None:
        while processes.look_up(launcher.pid, launcher.started):
            await asyncio.sleep(_LAUNCHER_S)
        # A launcher may pass SIGTERM on and exit, while the command is still saving.
        await asyncio.sleep(_LAUNCHER_S)
        if not self._machine.terminated:
            self._orphaned = True
            self._feed(machine.Terminated("its launcher is gone"))
            self._reaper.end()
            self._stop_recovering(machine.ProgramExited(-signal.SIGTERM, "its launcher is gone"))

    async def _follow_reaper(self) -> bool:
        """Pass on the command's exit, and return False if some processes cannot be killed."""
        reader, writer = await asyncio.open_unix_connection(sock=self._reaper.channel.dup())
        last, staying = b"", False
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (last := await reader.readline()) not in (b"", b"gone\n", b"stuck\n"):
                if last.startswith(b"exited "):
                    self._on_exit(int(last.split()[1]))
                elif self._recovery and last in _STARTERS_REPLIES:
                    self._recovery.starter.on_reply(last)
                elif not staying:
                    staying = True
                    self._review_consent()
                    if not self._reaper.signalled:
                        self.session.say(
                            "the command has left its workers running; waiting for them"
                        )
        gone = last == b"gone\n" or self._reaper.left
        if not gone and last != b"stuck\n":  # the reaper was killed, so its work falls to us
            gone = processes.end_orphans()
            remove_folder(self._command.folder)
        self._reaper_gone = True
        self._stop_recovering(machine.ProgramExited(-signal.SIGKILL, _describe(-signal.SIGKILL)))
        if not self._exited:
            self._on_exit(-signal.SIGKILL)
        return gone

    def _on_exit(self, status: int) -> None:
        exited = machine.ProgramExited(status, _describe(status))
        if self._recovery:
            told = not {-status, status - 128}.isdisjoint(_ENDING | self._signals)
            self._recovery.on_exit(exited, final=told or status in (0, rules.EVACUATED))
        else:
            self._exited = True
            self._feed(exited)

    def _on_guards_end(self, ending: rules.Ending, same_rank: bool) -> None:
        if ending.status == rules.EVACUATED:
            self._feed(machine.GuardEvacuated(ending.status, ending.reason, ending.cause))
        elif self._recovery and self._recovery.takes_failures and ending.cause:
            return  # an older guard ends its own process, which is then replaced like any other
        elif same_rank:  # else a launcher in between may restart its ranks
            self._feed(ending)

    def _can_consult(self) -> bool:
        return bool(self._guards.attached)

    async def _is_handled(self, alarm: rules.Alarm) -> bool:
        return await self._guards.all_handle(alarm.incident)

    def _act_on_program(self, effect: machine.RankEffect) -> None:
        match effect:
            case machine.KillCommand():
                self._reaper.end()
            case machine.RequestCheckpoint(order) if number := self._settings.checkpoint_signal:
                self.session.spawn(self._signal_trainers(order, number))

    async def _signal_trainers(self, order: Event, number: int) -> None:
        """Send each rank's trainer the checkpoint signal once, as soon as it has a handler."""
        signalled: set[trainers.RankVariables] = set()
        warned = False
        while True:
            # In a thread, since reading a process that is stuck in the driver can block for ever.
            found = await asyncio.to_thread(trainers.find_trainers, self._reaper.pid, number)
            if self._machine.order is not order or self._machine.state is not machine.CHECKPOINTING:
                return
            # A shell that was passed over must not get it once its trainers have exited.
            late = [each for each in found if each.rank not in signalled and not each.is_starter]
            for trainer in late if signalled else found:
                processes.send(trainer.pid, number)
                signalled.add(trainer.rank)
                self._signal_sent = True
            if not signalled and not warned:
                warned = True
                name = signal.Signals(number).name
                self.session.say(f"asked to evacuate, but no process handles {name} yet")
            await asyncio.sleep(_TRAINERS_S)

    def step_mark(self) -> object:
        if self._exited or (self._recovery and not self._recovery.at_work):
            return None
        # A checkpoint may take longer than a step.
        if not (self._machine.terminated or (self._machine.asked and self._machine.order)):
            with contextlib.suppress(OSError):
                self._last_touch = self._command.progress.stat().st_mtime_ns
                return self._last_touch
        # A guard answers for itself, and once it has left, its steps are over and not suspended.
        if self._last_touch and not self._guards.had_same_rank:
            self._suspended_at = time.monotonic()
        return None

    def suspended_at(self) -> float:
        return self._suspended_at

    def pulse(self, idle_s: float | None) -> ranks.Pulse | None:
        tree = filter(None, map(processes.look_up, processes.descendants(self._reaper.pid)))
        stopped, step = any(process.stopped for process in tree), None
        if not stopped and any(guard.same_rank for guard in self._guards.attached):
            return None
        # The program may have written its step's number into the file.
        with contextlib.suppress(OSError, ValueError), self._command.progress.open("rb") as file:
            step = int(file.read(18))
        return ranks.Pulse(idle_s=idle_s, step=step, stopped=stopped)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    return f"killed by signal {-status} ({signal.strsignal(-status)})"


def _exit_like(status: int) -> NoReturn:
    """Exit with a status, or die of the signal that a negative one names.

    It skips the interpreter's shutdown: the launcher is waiting, and there is nothing to tidy.
    """
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)

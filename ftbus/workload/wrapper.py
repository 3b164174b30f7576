"""`ftbus run`, from the moment that its keeper has been forked."""

import asyncio
import contextlib
import os
import resource
import shutil
import signal
from typing import Any, NoReturn

from ftbus.events.catalog import ranks
from ftbus.events.event import Event, Severity
from ftbus.workload import keeper, processes, rules
from ftbus.workload.evacuation import Evacuation
from ftbus.workload.hangs import HangWatch
from ftbus.workload.launch import Launch, Options
from ftbus.workload.nesting import Guards, WrapperLine, read_step
from ftbus.workload.peers import Peers
from ftbus.workload.rules import EVACUATED, Ending
from ftbus.workload.session import Session

_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT)
_PASSED_ON = (
    *_FROM_TERMINAL,
    *(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG),
    *(signal.SIGABRT, signal.SIGXCPU, signal.SIGPWR, *range(signal.SIGRTMIN, signal.SIGRTMAX)),
)
_LAUNCHER_S = 0.2
_GUARDS_FIRST_S = 1.0


def supervise(launch: Launch, options: Options, checkpoint_signal: int | None) -> NoReturn:
    async def main() -> None:
        _exit_like(await _Wrapper(launch, options, checkpoint_signal).run())

    asyncio.run(main())
    raise AssertionError("the wrapper ends only by exiting")


def _exit_like(status: int) -> NoReturn:
    """At once: the launcher is waiting, and there is nothing to tidy."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    return f"killed by signal {-status} ({signal.strsignal(-status)})"


class _Wrapper:
    def __init__(self, launch: Launch, options: Options, checkpoint_signal: int | None) -> None:
        loop = asyncio.get_running_loop()
        self._launch = launch
        self._hang_timeout = options.hang_timeout
        self._checkpoint_signal = checkpoint_signal
        self._session = Session(launch.identity, options)
        self._peers = Peers(self._session)
        self._hangs = HangWatch(self._session, self._peers, self, self._end)
        self._guards = Guards(self._on_guards_end)
        self._exited: asyncio.Future[int] = loop.create_future()
        self._ending: asyncio.Future[Ending] = loop.create_future()
        self._heard: set[str] = set()
        self._above = WrapperLine(launch.identity)
        self._evacuation = Evacuation(self._session, self._evacuate, self._on_deadline)
        self._signalled: str | None = None  # the evacuation that the command was told of
        self._terminated: str | None = None  # why, if it was told to end from outside
        self._session.listeners.append(self._hear)

    async def run(self) -> int:
        session = self._session
        self._take_signals()
        await self._guards.serve(self._launch.guards)
        self._above.tell("attach", True, self._above.same_rank)
        await session.open()
        tree = asyncio.create_task(self._follow_keeper())
        session.spawn(self._start_command())
        if self._hang_timeout:
            session.spawn(self._hangs.run(self._hang_timeout))
        if self._launch.launcher:
            session.spawn(self._follow_launcher(self._launch.launcher))
        await _first_of(self._exited, self._ending)
        status = await self._conclude()
        if stuck := not await tree:
            session.say("some processes cannot be killed; leaving them")
        # An agent that has the report and will see the exit needs no goodbye to be waited for.
        if stuck or not (self._ending.done() and session.reported and session.watched):
            await session.leave(_describe(status), in_haste=status != 0 and not stuck, stuck=stuck)
        return status

    async def _start_command(self) -> None:
        """Only once bound: the agent finds the job of what libftb posts by the binding."""
        try:
            await self._session.settle()
        finally:
            if not (self._ending.done() or self._terminated):
                self._launch.kept.release()

    async def _conclude(self) -> int:
        """Make the rank's last report, and give its exit status."""
        if not self._ending.done() and self._exited.result() > 0:
            await asyncio.wait([self._ending], timeout=self._peers.moment_s)
        if self._ending.done():
            ending, answered = self._ending.result(), self._evacuation.answered
            await self._above.report_ending(self._session, ending, answered=answered)
            return ending.status
        status = self._exited.result()
        if self._signalled and not self._terminated:
            await self._answer_evacuation(self._signalled, status)
            return EVACUATED
        if status and not self._above.same_rank:
            kind = ranks.FTB_MPI_PROCS_ABORTED if self._terminated else ranks.FTB_MPI_PROCS_DEAD
            await self._session.report(kind, self._terminated or _describe(status))
        return status

    async def _answer_evacuation(self, order: str, status: int) -> None:
        saved = status in (0, EVACUATED)
        kind = ranks.FTB_MPI_PROCS_CKPTED if saved else ranks.FTB_MPI_PROCS_CKPT_FAIL
        self._evacuation.answered = True
        await self._session.report(kind, _describe(status), order)
        if self._evacuation.order:  # else its deadline has passed
            answered = self._session.spawn(self._peers.wait_all_answered(order))
            await _first_of(answered, self._ending)
        self._above.tell("end", EVACUATED, _describe(status), order)

    def _take_signals(self) -> None:
        loop, kept = asyncio.get_running_loop(), self._launch.kept
        loop.add_signal_handler(signal.SIGTERM, self._terminate, "terminated by SIGTERM")
        for number in _PASSED_ON:
            if signal.getsignal(number) == signal.SIG_IGN:
                continue
            if not (kept.shares_terminal and number == signal.SIGTSTP):
                loop.add_signal_handler(number, self._pass_on, number)
        signal.pthread_sigmask(signal.SIG_SETMASK, kept.mask)

    def _pass_on(self, number: int) -> None:
        if not (self._launch.kept.shares_terminal and number in _FROM_TERMINAL):
            self._order(number)

    def _order(self, order: int) -> None:
        with contextlib.suppress(OSError):
            self._launch.kept.line.send(bytes([order]))

    def _terminate(self, why: str) -> None:
        self._terminated = why
        self._order(keeper.END)
        if self._evacuation.answered and not self._ending.done():
            self._ending.set_result(Ending(EVACUATED, why))  # it has answered, and only waits

    async def _follow_launcher(self, launcher: processes.Process) -> None:
        while processes.look_up(launcher.pid, launcher.started):
            await asyncio.sleep(_LAUNCHER_S)
        self._terminate("its launcher is gone")

    async def _follow_keeper(self) -> bool:
        """Whether the whole tree has gone."""
        reader, writer = await asyncio.open_unix_connection(sock=self._launch.kept.line.dup())
        last = b""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (last := await reader.readline()).startswith(b"exited "):
                self._exited.set_result(int(last.split()[1]))
        gone = last == b"gone\n"
        if not gone and last != b"stuck\n":
            gone = processes.end_orphans()
            shutil.rmtree(self._launch.folder, ignore_errors=True)
        if not self._exited.done():
            self._exited.set_result(-signal.SIGKILL)
        return gone

    def _hear(self, event: Event) -> None:
        if (incident := rules.incident(event)) in self._heard or self._ending.done():
            return
        self._heard.add(incident)
        if ending := rules.ending_for(event):
            if self._guards:
                self._session.spawn(self._end_unless_spared(ending, incident))
            else:
                self._end(ending)
        elif (level := rules.fault_level(event)) and level.severity >= Severity.WARNING:
            self._session.note(rules.describe_fault(event))

    async def _end_unless_spared(self, ending: Ending, incident: str) -> None:
        if await self._guards.spare(incident):
            self._above.tell("spare", incident)
        else:
            self._end(ending)

    def _end(self, ending: Ending) -> None:
        if self._session.observing:
            self._session.note(f"only observing: {ending.reason}")
        elif not self._ending.done():
            self._order(keeper.END)
            self._ending.set_result(ending)

    def _evacuate(self, order: str) -> None:
        if self._checkpoint_signal and not self._exited.done():
            self._signalled = order
            self._order(self._checkpoint_signal)

    def _on_deadline(self, ending: Ending) -> None:
        # Guards keep the deadline themselves, and know whether they have answered.
        delay_s = _GUARDS_FIRST_S if self._guards else 0
        asyncio.get_running_loop().call_later(delay_s, self._end, ending)

    def _on_guards_end(self, ending: Ending, same_rank: bool) -> None:
        if ending.status != EVACUATED:
            # A launcher in between may restart its ranks, unless the event is for it too.
            if same_rank:
                self._end(ending)
        elif not self._ending.done():
            self._evacuation.answered = True
            self._ending.set_result(ending)
            # The program is on its way out, through its own `finally` blocks.
            asyncio.get_running_loop().call_later(self._launch.grace_s, self._order, keeper.END)

    def mark(self) -> object:
        if self._exited.done() or (self._signalled and self._evacuation.order):
            return None  # a checkpoint may take longer than a step
        try:
            return self._launch.progress.stat().st_mtime_ns
        except OSError:
            return None

    def pulse(self, idle_s: float | None) -> ranks.Pulse | None:
        tree = filter(None, map(processes.look_up, processes.descendants(self._launch.kept.pid)))
        stopped = any(process.stopped for process in tree)
        if self._guards.runs_the_rank and not stopped:
            return None
        return ranks.Pulse(idle_s=idle_s, step=read_step(self._launch.progress), stopped=stopped)

"""`ftbus run`, which drives the rank's machine from outside the program, once its reaper runs."""

import asyncio
import contextlib
import math
import os
import resource
import shutil
import signal
import time
from typing import NoReturn

from ftbus.events.catalog import ranks
from ftbus.workload import machine, processes, rules
from ftbus.workload.driver import RankDriver
from ftbus.workload.launch import Options, WrappedCommand
from ftbus.workload.nesting import GuardServer

_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT)
_PASSED_ON = (
    *_FROM_TERMINAL,
    *(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG),
    *(signal.SIGABRT, signal.SIGXCPU, signal.SIGPWR, *range(signal.SIGRTMIN, signal.SIGRTMAX)),
)
_LAUNCHER_S = 0.2


class Wrapper(RankDriver):
    """Supervises one command: passes signals on, hears of its exit, and exits in its place."""

    is_wrapper = True

    def __init__(self, command: WrappedCommand, options: Options, checkpoint_signal: int) -> None:
        super().__init__(command.identity, options, bool(checkpoint_signal))
        self._command = command
        self._reaper = command.reaper
        self._checkpoint_signal = checkpoint_signal
        self._guards = GuardServer(self._on_guards_end)
        self._exited = False
        self._last_touch = 0  # of the progress file
        self._suspended_at = -math.inf

    async def run(self) -> NoReturn:
        """Run the command to its end, and exit this process with the rank's status."""
        session = self.session
        self._take_signals()
        await self._guards.serve(self._command.guards)
        await self._open()
        tree_gone = asyncio.create_task(self._follow_reaper())
        session.spawn(self._start_command())
        if self._command.launcher:
            session.spawn(self._follow_launcher(self._command.launcher))
        status = (await self._wait_for_end()).status
        if self._machine.state is machine.EVACUATED:
            # A guarded program is on its way out, through its own `finally` blocks.
            asyncio.get_running_loop().call_later(self._command.grace_s, self._reaper.end)
        if stuck := not await tree_gone:
            session.say("some processes cannot be killed; leaving them")
        # An agent that has the report and will see the exit need not be told that the rank leaves.
        aborted = self._machine.state is machine.ABORTED
        if stuck or not (aborted and session.reported and session.watched):
            await session.leave(_describe(status), hurry=status != 0 and not stuck, stuck=stuck)
        _exit_like(status)

    async def _start_command(self) -> None:
        """Let the command begin once the rank is bound, unless the rank has been ended already.

        The agent needs the binding to find the job of whatever the command posts through libftb.
        """
        try:
            await self.session.wait_bound()
        finally:
            if self._machine.state in machine.LIVE and not self._machine.terminated:
                self._reaper.release()

    def _take_signals(self) -> None:
        """Pass signals on to the command. They have been blocked since the reaper was forked."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._terminate, "terminated by SIGTERM")
        for number in _PASSED_ON:
            if signal.getsignal(number) == signal.SIG_IGN:
                continue
            if not (self._reaper.shares_terminal and number in _FROM_TERMINAL):
                loop.add_signal_handler(number, self._reaper.send, number)
            elif number != signal.SIGTSTP:  # which must stop the wrapper along with its command
                loop.add_signal_handler(number, lambda: None)  # the command has had it already
        signal.pthread_sigmask(signal.SIG_SETMASK, self._reaper.mask)

    def _terminate(self, reason: str) -> None:
        self._reaper.end()
        self._feed(machine.Terminated(reason))

    async def _follow_launcher(self, launcher: processes.ProcessInfo) -> None:
        while processes.look_up(launcher.pid, launcher.started):
            await asyncio.sleep(_LAUNCHER_S)
        self._terminate("its launcher is gone")

    async def _follow_reaper(self) -> bool:
        """Pass on the command's exit, and return whether its whole tree of processes has gone."""
        reader, writer = await asyncio.open_unix_connection(sock=self._reaper.channel.dup())
        last = b""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (last := await reader.readline()).startswith(b"exited "):
                self._on_exit(int(last.split()[1]))
        gone = last == b"gone\n"
        if not gone and last != b"stuck\n":  # the reaper was killed, so its work falls to us
            gone = processes.end_orphans()
            shutil.rmtree(self._command.folder, ignore_errors=True)
        if not self._exited:
            self._on_exit(-signal.SIGKILL)
        return gone

    def _on_exit(self, status: int) -> None:
        self._exited = True
        self._feed(machine.ProgramExited(status, _describe(status)))

    def _on_guards_end(self, ending: rules.Ending, same_rank: bool) -> None:
        if ending.status == rules.EVACUATED:
            self._feed(machine.GuardEvacuated(ending.status, ending.reason, ending.cause))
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
            case machine.RequestCheckpoint():
                self._reaper.send(self._checkpoint_signal)

    def step_mark(self) -> object:
        if self._exited:
            return None
        # A checkpoint may take longer than a step.
        if not (self._machine.asked and self._machine.order):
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

"""Runs a site's burn-in commands, with a time-out, and keeps the end of what they print."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ftbus.cli.text import escape_controls
from ftbus.events.catalog.repairs import LONGEST_OUTPUT
from ftbus.workload import processes
from ftbus_agents.node.holders import ChipHolders
from ftbus_agents.node.remedies import subreaper

_POLL_S = 0.1
_KEPT_BYTES = 4 * LONGEST_OUTPUT
_ENDS_WITHIN_S = subreaper.GRACE_S + processes.UNKILLABLE_S + 5


@dataclass(eq=False)
class BurnIn:
    """One run of the commands. It holds the last bytes that the latest of them has printed."""

    holders: ChipHolders  # told to ignore these processes, which are no job's
    environment: Mapping[str, str]
    why_stop: Callable[[], str | None]  # asked again and again while a command runs
    _printed: bytearray = field(default_factory=bytearray, init=False)

    @property
    def output(self) -> str:
        return tail(bytes(self._printed))

    async def run(self, commands: Sequence[Sequence[str]], timeout_s: float) -> str | None:
        """Run the commands in order. Return None if all of them pass, and else why not."""
        deadline = time.monotonic() + timeout_s
        for command in commands:
            self._printed.clear()
            try:
                failure = await self._run_one(command, deadline)
            except TimeoutError:
                failure = f"{command[0]} had not ended after {timeout_s:g} s"
            except OSError as error:
                failure = f"cannot run {command[0]}: {error.strerror}"
            if failure:
                return failure
        return None

    async def _run_one(self, command: Sequence[str], deadline: float) -> str | None:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", subreaper.__name__, str(os.getpid()), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **self.environment},
            start_new_session=True,
        )
        assert process.stdout
        loop, pipe = asyncio.get_running_loop(), process.stdout.fileno()
        os.set_blocking(pipe, False)
        loop.add_reader(pipe, self._read, pipe)
        started = processes.look_up(process.pid)
        self.holders.ignored = (started.pid, started.started) if started else None
        try:
            while process.poll() is None:
                if reason := self.why_stop():
                    return reason
                if time.monotonic() >= deadline:
                    raise TimeoutError
                await asyncio.sleep(_POLL_S)
        finally:
            try:
                await _end(process)
            finally:
                self._read(pipe)
                loop.remove_reader(pipe)
                process.stdout.close()
                self.holders.ignored = None
        status = process.returncode
        return f"{command[0]} {describe_status(status)}" if status else None

    def _read(self, pipe: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(pipe, 2**20):
                self._printed[:] = (self._printed + data)[-_KEPT_BYTES:]
            else:
                asyncio.get_running_loop().remove_reader(pipe)


async def _end(process: subprocess.Popen[bytes]) -> None:
    """Have the subreaper end all that is below it, and wait for that."""
    process.terminate()
    deadline = time.monotonic() + _ENDS_WITHIN_S
    while process.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S / 5)


def describe_status(status: int) -> str:
    number = -status if status < 0 else status - 128
    if number in [*signal.Signals]:
        return f"was ended by {signal.Signals(number).name}"
    return f"exited with {status}"


def tail(printed: bytes) -> str:
    """Return the end of a command's output, as lines that are safe in a terminal or a page."""
    lines = printed.decode(errors="replace").expandtabs().splitlines()
    return "\n".join(map(escape_controls, lines)).strip()[-LONGEST_OUTPUT:]

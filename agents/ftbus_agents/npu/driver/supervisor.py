"""Starts worker processes, sends them calls, and kills those that hang. It runs in the agent."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from ftbus.linux import memfd_create
from ftbus_agents.npu.driver import messages
from ftbus_agents.npu.driver.config import DriverConfig
from ftbus_agents.npu.driver.interface import ChipAddress, DriverError, FaultEvent
from ftbus_agents.npu.driver.library import DEPENDENCY_FOLDERS
from ftbus_agents.npu.driver.messages import CallTarget, DriverCall, T

MAX_STUCK = 4  # with this many workers stuck in the kernel, no more are started
_START_ALLOWANCE_S = 30  # for the interpreter itself, on a busy machine
EXIT_WAIT_S = 1  # how long a killed worker gets to exit


class WorkerLost(DriverError):
    """The call hung or crashed, and its worker is gone. It may or may not have taken effect."""


class WorkerProcess:
    """Is the agent's handle on one worker: the process, its socket, and the call in progress.

    A call that hangs, crashes or is cancelled ends the worker, which is never used again.
    """

    def __init__(self, on_event: Callable[[FaultEvent], None], on_exit: Callable[[], None]) -> None:
        self.addresses: list[ChipAddress] = []
        self.ended_at: float | None = None
        self.busy_with: CallTarget | None = None  # the target of the call in progress
        self._on_event, self._on_exit = on_event, on_exit
        self._resetting = False
        self._reply: asyncio.Future[Any] | None = None
        self._buffer = bytearray()
        self._loop = asyncio.get_running_loop()
        self._call_name_fd = memfd_create("dcmi-call")  # holds the current DCMI call
        self._socket, theirs = socket.socketpair()
        fds = (theirs.fileno(), self._call_name_fd)
        module = f"{__package__}.worker"
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, (os.getpid(), *fds))],
                    pass_fds=fds,
                    env=_environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the agent
                )
            except OSError:
                self._socket.close()
                os.close(self._call_name_fd)
                raise
        self.pid = self._process.pid
        self._loop.add_reader(self._socket, self._receive)

    @property
    def exists(self) -> bool:
        return self._process.poll() is None

    async def call(self, target: CallTarget, timeout_s: float, call: DriverCall[T]) -> T:
        """Return the call's result. Raises the driver's DriverError, or WorkerLost."""
        if self.ended_at is not None:
            raise DriverError(call.method, "the worker has ended")
        self.busy_with, self._resetting = target, call.method in messages.RESET_CALLS
        self._reply = reply = self._loop.create_future()
        try:
            self._socket.sendall(messages.frame(call))
            await asyncio.wait([reply], timeout=timeout_s)
        except ConnectionError:
            reply.set_result(self._end_as_lost("the worker died"))
        except asyncio.CancelledError:
            if not reply.done():
                self.end()
            raise
        if not reply.done():
            reply.set_result(self._end_as_lost(f"no answer in {timeout_s:g} s"))
        if isinstance(value := reply.result(), WorkerLost):
            await self._add_exit_status(value)
        if isinstance(value, DriverError):
            raise value
        return cast(T, value)

    def end(self) -> None:
        """Disconnect from the worker, and kill it unless it is inside a reset call.

        A worker in a reset call exits by itself when the call returns or its time limit passes.
        """
        if self.ended_at is not None:
            return
        self.ended_at = time.monotonic()
        self._loop.remove_reader(self._socket)
        self._socket.close()
        os.close(self._call_name_fd)
        if not self._resetting:
            self._process.kill()
        if self._reply and not self._reply.done():
            self._loop.call_soon(_resolve, self._reply, WorkerLost("worker", "it was stopped"))

    def _end_as_lost(self, reason: str) -> WorkerLost:
        """End the worker, and return an error that names the DCMI call that it was in."""
        call = os.pread(self._call_name_fd, 128, 0).partition(b"\0")[0].decode()
        self.end()
        return WorkerLost(call or "start", reason)

    async def _add_exit_status(self, error: WorkerLost) -> None:
        await _wait_until_gone([self], EXIT_WAIT_S)
        status = self._process.returncode
        if status and status != -signal.SIGKILL:
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            error.reason += f" ({cause})"

    def _receive(self) -> None:
        """Read what the worker has sent, and pass on its events and results in their order."""
        try:
            data = self._socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            error = self._end_as_lost("the worker died")
            if self._reply:
                _resolve(self._reply, error)
            self._on_exit()
            return
        self._buffer += data
        while len(self._buffer) >= messages.LENGTH.size:
            end = messages.LENGTH.size + messages.LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            batch = pickle.loads(self._buffer[messages.LENGTH.size : end])
            del self._buffer[:end]
            for message in batch:
                if isinstance(message, FaultEvent):
                    self._on_event(message)
                elif self._reply:
                    self.busy_with, self._resetting = None, False
                    _resolve(self._reply, message.value)


class WorkerSupervisor:
    """Starts workers, and keeps track of each until its process has really gone.

    A process that is stuck in the kernel ignores even SIGKILL. Remembering those keeps the agent
    from piling up more of them on the same call.
    """

    def __init__(
        self,
        config: DriverConfig,
        on_event: Callable[[FaultEvent], None],
        on_exit: Callable[[], None],
    ) -> None:
        self._open: DriverCall[list[ChipAddress]] = DriverCall("open", (config,))
        self._on_event, self._on_exit = on_event, on_exit
        self._all: list[WorkerProcess] = []

    def stuck(self) -> list[WorkerProcess]:
        """Return the workers that have been ended, but whose processes still exist."""
        self._all = [worker for worker in self._all if worker.exists or worker.ended_at is None]
        return [worker for worker in self._all if worker.ended_at is not None]

    def pids(self) -> set[int]:
        return {worker.pid for worker in self._all if worker.exists}

    def stuck_on(self, target: CallTarget) -> bool:
        return any(worker.busy_with == target for worker in self.stuck())

    async def wait_for_exits(self) -> None:
        """Give the workers that were just ended a moment to exit."""
        recent = time.monotonic() - EXIT_WAIT_S
        dying = [worker for worker in self.stuck() if (worker.ended_at or 0) > recent]
        await _wait_until_gone(dying, EXIT_WAIT_S)

    async def start(self, timeout_s: float) -> WorkerProcess:
        """Return a new worker that has opened the driver and found chips, or raise DriverError."""
        await self.wait_for_exits()
        if len(stuck := self.stuck()) >= MAX_STUCK or self.stuck_on("open"):
            pids = ", ".join(str(worker.pid) for worker in stuck)
            raise DriverError("start", f"earlier workers are stuck in the driver (pid {pids})")
        try:
            worker = WorkerProcess(self._on_event, self._on_exit)
        except OSError as error:
            raise DriverError("start", f"cannot start a worker: {error}") from None
        self._all.append(worker)
        try:
            await worker.call("open", _START_ALLOWANCE_S, messages.HELLO)
            worker.addresses = await worker.call("open", timeout_s, self._open)
            if not worker.addresses:
                raise DriverError("dcmi_get_card_list", "the driver lists no chips")
        except BaseException:
            worker.end()
            raise
        return worker

    async def end_all(self, timeout_s: float) -> list[int]:
        """End every worker, and return the pids of those that outlast the time-out."""
        for worker in self._all:
            worker.end()
        await _wait_until_gone(self._all, timeout_s)
        return [worker.pid for worker in self.stuck()]


async def _wait_until_gone(workers: list[WorkerProcess], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(worker.exists for worker in workers) and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


def _resolve(reply: asyncio.Future[Any], value: object) -> None:
    if not reply.done():
        reply.set_result(value)


def _environment() -> dict[str, str]:
    """Return the worker's environment, with libdcmi's dependencies on the loader's path."""
    installed = [folder for folder in DEPENDENCY_FOLDERS if Path(folder).is_dir()]
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *installed])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(folders)}

"""The daemon's side of its worker processes: starting, calling and being rid of them."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from ftbus_agents.npu.driver.interface import RESET_CALLS, DriverError, Slot
from ftbus_agents.npu.driver.library import DEPENDENCY_FOLDERS
from ftbus_agents.npu.driver.outbox import LENGTH, Callback, frame
from ftbus_agents.npu.driver.sources import Source

MAX_STUCK = 4
_START_ALLOWANCE_S = 30  # for the interpreter itself, on a busy machine
TIME_TO_DIE_S = 1


class WorkerLost(DriverError):
    """The call hung or crashed, and its worker is gone. It may or may not have taken effect."""


class Worker:
    """One process. A call that does not return normally, if only by cancellation, ends it."""

    def __init__(
        self, on_callback: Callable[[Callback], None], on_death: Callable[[], None]
    ) -> None:
        self.slots: list[Slot] = []
        self.ended_at: float | None = None
        self.busy_with: Hashable = None  # the subject of the call in progress
        self._on_callback, self._on_death = on_callback, on_death
        self._resetting = False
        self._reply: asyncio.Future[Any] | None = None
        self._buffer = bytearray()
        self._loop = asyncio.get_running_loop()
        self._note = os.memfd_create("dcmi-call")  # the worker names each call here first
        self._socket, theirs = socket.socketpair()
        fds = (theirs.fileno(), self._note)
        module = f"{__package__}.worker"
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, (os.getpid(), *fds))],
                    pass_fds=fds,
                    env=_environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the daemon
                )
            except OSError:
                self._socket.close()
                os.close(self._note)
                raise
        self.pid = self._process.pid
        self._loop.add_reader(self._socket, self._receive)

    @property
    def exists(self) -> bool:
        return self._process.poll() is None

    async def call(self, subject: Hashable, timeout_s: float, method: str, *arguments: Any) -> Any:
        if self.ended_at is not None:
            raise DriverError(method, "the worker has ended")
        self.busy_with, self._resetting = subject, method in RESET_CALLS
        self._reply = reply = self._loop.create_future()
        try:
            self._socket.sendall(frame((method, arguments)))
            await asyncio.wait([reply], timeout=timeout_s)
        except ConnectionError:
            reply.set_result(self._lost("the worker died"))
        except asyncio.CancelledError:
            if not reply.done():
                self.end()
            raise
        if not reply.done():
            reply.set_result(self._lost(f"no answer in {timeout_s:g} s"))
        if isinstance(value := reply.result(), WorkerLost):
            await self._add_cause_of_death(value)
        if isinstance(value, DriverError):
            raise value
        return value

    def end(self) -> None:
        """Kill it, unless it is inside a reset: that ends by itself, within a limit of its own."""
        if self.ended_at is not None:
            return
        self.ended_at = time.monotonic()
        self._loop.remove_reader(self._socket)
        self._socket.close()
        os.close(self._note)
        if not self._resetting:
            self._process.kill()
        if self._reply and not self._reply.done():
            self._loop.call_soon(_resolve, self._reply, WorkerLost("worker", "it was stopped"))

    def _lost(self, reason: str) -> WorkerLost:
        call = os.pread(self._note, 128, 0).partition(b"\0")[0].decode()
        self.end()
        return WorkerLost(call or "start", reason)

    async def _add_cause_of_death(self, error: WorkerLost) -> None:
        await wait_until_gone([self], TIME_TO_DIE_S)
        status = self._process.returncode
        if status and status != -signal.SIGKILL:
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            error.reason += f" ({cause})"

    def _receive(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            error = self._lost("the worker died")
            if self._reply:
                _resolve(self._reply, error)
            self._on_death()
            return
        self._buffer += data
        while len(self._buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            messages = pickle.loads(self._buffer[LENGTH.size : end])
            del self._buffer[:end]
            for message in messages:
                if isinstance(message, Callback):
                    self._on_callback(message)
                elif self._reply:
                    self.busy_with, self._resetting = None, False
                    _resolve(self._reply, message.value)


class Workers:
    """Every worker that still exists. One that is stuck in the kernel ignores even SIGKILL."""

    def __init__(
        self, source: Source, on_callback: Callable[[Callback], None], on_death: Callable[[], None]
    ) -> None:
        self._source, self._on_callback, self._on_death = source, on_callback, on_death
        self._all: list[Worker] = []

    def stuck(self) -> list[Worker]:
        self._all = [worker for worker in self._all if worker.exists or worker.ended_at is None]
        return [worker for worker in self._all if worker.ended_at is not None]

    def stuck_on(self, subject: Hashable) -> bool:
        return any(worker.busy_with == subject for worker in self.stuck())

    async def settle(self) -> None:
        """Give those that were just ended a moment to go."""
        recent = time.monotonic() - TIME_TO_DIE_S
        dying = [worker for worker in self.stuck() if (worker.ended_at or 0) > recent]
        await wait_until_gone(dying, TIME_TO_DIE_S)

    async def start(self, timeout_s: float) -> Worker:
        """A new worker that has opened the driver and found chips."""
        await self.settle()
        if len(stuck := self.stuck()) >= MAX_STUCK or self.stuck_on("open"):
            pids = ", ".join(str(worker.pid) for worker in stuck)
            raise DriverError("start", f"earlier workers are stuck in the driver (pid {pids})")
        try:
            worker = Worker(self._on_callback, self._on_death)
        except OSError as error:
            raise DriverError("start", f"cannot start a worker: {error}") from None
        self._all.append(worker)
        try:
            await worker.call("open", _START_ALLOWANCE_S, "hello")
            worker.slots = await worker.call("open", timeout_s, "open", self._source)
            if not worker.slots:
                raise DriverError("dcmi_get_card_list", "the driver lists no chips")
        except BaseException:
            worker.end()
            raise
        return worker

    async def end_all(self, timeout_s: float) -> list[int]:
        """The pids of those that outlast the time-out."""
        for worker in self._all:
            worker.end()
        await wait_until_gone(self._all, timeout_s)
        return [worker.pid for worker in self.stuck()]


async def wait_until_gone(workers: list[Worker], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(worker.exists for worker in workers) and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


def _resolve(reply: asyncio.Future[Any], value: object) -> None:
    if not reply.done():
        reply.set_result(value)


def _environment() -> dict[str, str]:
    installed = [folder for folder in DEPENDENCY_FOLDERS if Path(folder).is_dir()]
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *installed])
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(folders)}

"""A client's session across reconnects: who is told when the bus comes and goes, and replies."""

import asyncio
import contextlib
import itertools
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Protocol

from ftbus.client.link import Link
from ftbus.errors import BusError, OutcomeUnknown, Unreachable, rejection
from ftbus.wire.addresses import client_urls
from ftbus.wire.credentials import read_credentials
from ftbus.wire.frames import PROTOCOL, Message, checked_name

Handler = Callable[[Message], None]
Replies = dict[int, asyncio.Future[Message]]
REQUEST_TIMEOUT_S = 30.0


class _Process:
    """Spares each publish a system call."""

    pid = os.getpid()


_process = _Process()
os.register_at_fork(after_in_child=lambda: setattr(_process, "pid", os.getpid()))


class Party(Protocol):
    """Something that has standing with the broker, and must renew it on each new session."""

    def bus_back(self) -> None: ...

    def bus_away(self) -> None: ...


class Connection:
    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        credentials: str | os.PathLike[str] | None = None,
        name: str | None = None,
        role: str | None = None,
        node: str | None = None,
    ) -> None:
        self.name = checked_name(_program_name() if name is None else name, "a client's name")
        self.instance = secrets.token_hex(8)
        self.welcome: Message = {}  # the latest
        self.up = False
        self.node: Message | None = None  # the greeting of the agent on whose socket we are
        self.on_node_change: Callable[[], None] = lambda: None
        self.failure: BusError | None = None
        self.parties: dict[Party, None] = {}
        self.by_id: dict[int, Handler] = {}  # streams and requests
        self.by_type: dict[str, Handler] = {}
        self.relayed: Handler | None = None  # takes what is for an agent's local programs
        self.ids = itertools.count(1)
        self.loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._offset_s = time.time() - time.monotonic()
        self._changed = asyncio.Event()
        self._requests: Replies = {}
        self._node_requests: Replies = {}
        credentials = credentials or os.environ.get("FTBUS_CREDENTIALS")
        hello = {"t": "hello", "protocol": PROTOCOL, "client": self.name, "instance": self.instance}
        self.link = Link(
            # A node socket grants no role.
            client_urls(url, node_socket=role is None),
            read_credentials(Path(credentials)) if credentials else None,
            {**hello, "role": role, "node": node},
            self,
        )
        self.send = self.link.send

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            if os.getpid() == self._pid:
                # Best effort: without it, the broker ends the session when it times out.
                self.send({"t": "bye"})
                self.link.flush(linger=self.up or self.node is not None)
                self.failure = self.failure or BusError("the connection to the bus is closed")
                task.cancel()
                await asyncio.wait([task])
                self._announce()

    async def _run(self) -> None:
        try:
            await self.link.run()
        except Exception as error:
            self.failure = error if isinstance(error, BusError) else BusError(repr(error))
            self._announce()

    def check(self) -> None:
        if _process.pid != self._pid:
            raise BusError("this connection was made before a fork; connect again in the child")
        if self.failure is not None:
            raise self.failure.with_traceback(None)

    def now(self) -> float:
        return time.monotonic() + self._offset_s

    async def wait_up(self, timeout: float | None) -> None:
        try:
            async with asyncio.timeout(timeout):
                while not self.up:
                    self.check()
                    await self._changed.wait()
        except TimeoutError:
            raise self.link.unreachable() from None

    async def request(self, message: Message, timeout: float | None = REQUEST_TIMEOUT_S) -> Message:
        """Raises OutcomeUnknown if the connection breaks before the reply."""
        self.check()
        await self.wait_up(timeout)
        return await self._exchange(self._requests, message, timeout)

    async def ask_node(
        self, message: Message, timeout: float | None = REQUEST_TIMEOUT_S
    ) -> Message:
        """A request that the agent answers itself, with or without a broker."""
        self.check()
        if self.node is None:
            raise Unreachable(f"no agent answers at {self.link.url}")
        return await self._exchange(self._node_requests, message, timeout)

    async def _exchange(self, pending: Replies, message: Message, timeout: float | None) -> Message:
        request_id = next(self.ids)
        reply: asyncio.Future[Message] = self.loop.create_future()
        pending[request_id] = reply
        self.send({**message, "id": request_id})
        try:
            async with asyncio.timeout(timeout):
                answer = await reply
        except TimeoutError:
            raise OutcomeUnknown(f"{self.link.url} did not reply in time") from None
        finally:
            del pending[request_id]
        if answer["t"] == "error":
            raise rejection(answer["code"], answer["reason"])
        if answer["t"] == "away":
            self.check()
            raise OutcomeUnknown(f"the connection to {self.link.url} broke before the reply")
        return answer

    def received(self, message: Message) -> None:
        kind = message["t"]
        if "via" in message:
            if self.relayed:
                self.relayed(message)
        elif "id" in message:
            self._route(message)
        elif kind == "pong":
            self._offset_s = message["time"] - time.monotonic()
        elif kind == "welcome":
            self._bus_ended()
            self._offset_s = message["time"] - time.monotonic()
            self.welcome, self.up = message, True
            self._announce()
        elif kind == "away":
            self._bus_ended()
        elif kind == "node":
            self.link.troubles[self.link.url] = "the agent answers, but it has no broker"
            self.node = message
            self.on_node_change()
        if "via" not in message and (handler := self.by_type.get(kind)):
            handler(message)

    def _route(self, message: Message) -> None:
        if handler := self.by_id.get(message["id"]):
            handler(message)
        elif reply := self._requests.get(message["id"]) or self._node_requests.get(message["id"]):
            if not reply.done():
                reply.set_result(message)
        elif message["t"] in ("subscribed", "changes"):
            # Asked for in an earlier session, and passed on by an agent in this one.
            self.send({"t": "cancel", "stream": message["id"]})

    def link_ended(self) -> None:
        self._bus_ended()
        if self.node is not None:
            self.node = None
            _abandon(self._node_requests)
            self.on_node_change()

    def _bus_ended(self) -> None:
        if self.up:
            self.up = False
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        if not self.up:
            _abandon(self._requests)
        for party in list(self.parties):
            if self.up:
                party.bus_back()
            else:
                party.bus_away()


def _abandon(requests: Replies) -> None:
    for reply in requests.values():
        if not reply.done():
            reply.set_result({"t": "away"})


def _program_name() -> str:
    name = Path(sys.argv[0]).stem if sys.argv else ""
    return name[:64] if name.isprintable() and name.strip("-") and name[0] != "-" else "python"

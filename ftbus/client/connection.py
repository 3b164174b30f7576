"""A client's lasting connection to the bus, across the sessions that its link opens and loses."""

import asyncio
import contextlib
import itertools
import os
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from msgspec.structs import replace

from ftbus.arguments import checked_path
from ftbus.client.link import Link
from ftbus.errors import BusError, OutcomeUnknown, Unreachable
from ftbus.wire import messages
from ftbus.wire.addresses import client_urls
from ftbus.wire.credentials import read_credentials
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import PROTOCOL, BaseRequest, Envelope, Hello, Message

Handler = Callable[[Any], None]
PendingReplies = dict[int, asyncio.Future[Message | Envelope]]
REQUEST_TIMEOUT_S = 30.0


# This process's id, kept so that a publish can check for a fork without a system call.
_current = SimpleNamespace(pid=os.getpid())
os.register_at_fork(after_in_child=lambda: setattr(_current, "pid", os.getpid()))


class SessionListener(Protocol):
    """Has state on the broker, such as a subscription, and restores it in each new session."""

    def session_started(self) -> None: ...

    def session_ended(self) -> None: ...


class Connection:
    """Tracks whether the client has a session, and routes each message that arrives.

    A message with an `id` goes to that stream's handler in `by_id`, or to the request that awaits
    it. Any other goes to its handler in `by_type`. On a node socket there are two peers: the agent
    (`node`) may be there while the broker (`up`) is not.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        credentials: str | os.PathLike[str] | None = None,
        name: str | None = None,
        role: str | None = None,
        node: str | None = None,
    ) -> None:
        self.name = checked_name(_program_name() if name is None else name, "a client's name")
        self.instance = os.urandom(8).hex()
        self.welcome: messages.Welcome | None = None  # the latest
        self.up = False  # whether it has a session with a broker
        self.node: messages.AgentGreeting | None = None  # set while on an agent's socket
        self.on_node_change: Callable[[], None] = lambda: None
        self.failure: BusError | None = None  # set once it has ended for good
        self.listeners: dict[SessionListener, None] = {}
        self.by_id: dict[int, Handler] = {}
        self.by_type: dict[type, Handler] = {
            messages.Pong: self._set_clock,
            messages.Welcome: self._on_welcome,
            messages.Away: lambda _: self._end_session(),
            messages.AgentGreeting: self._on_agent_greeting,
        }
        self.relayed: Handler | None = None  # takes what is for an agent's local programs
        self.ids = itertools.count(1)
        self.loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._offset_s = time.time() - time.monotonic()  # from the monotonic clock to the bus's
        self._changed = asyncio.Event()
        self._requests: PendingReplies = {}
        self._node_requests: PendingReplies = {}
        if credentials is None or credentials == "":
            credentials = os.environ.get("FTBUS_CREDENTIALS") or None
        if role is not None:
            checked_name(role, "a role")
        hello = Hello(PROTOCOL, client=self.name, instance=self.instance, role=role, node=node)
        urls = client_urls(url, node_socket=role is None)  # a node socket grants no role
        key = None
        if credentials is not None:
            key = read_credentials(checked_path(credentials, "credentials"))
        self.link = Link(urls, key, hello, self._on_message, self._on_link_end)
        self.send = self.link.send

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the link running during the block, and say goodbye at its end."""
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            if os.getpid() == self._pid:
                # Best effort: without it, the broker ends the session when it times out.
                self.send(messages.Bye())
                self.link.flush(linger=self.up or self.node is not None)
                self.failure = self.failure or BusError("the connection to the bus is closed")
                task.cancel()
                await asyncio.wait([task])
                self._notify()

    async def _run(self) -> None:
        try:
            await self.link.run()
        except Exception as error:
            self.failure = error if isinstance(error, BusError) else BusError(repr(error))
            self._notify()

    def check(self) -> None:
        """Raise if the connection has ended for good, or was made by a parent process."""
        if _current.pid != self._pid:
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

    async def request(
        self, request: BaseRequest, timeout: float | None = REQUEST_TIMEOUT_S
    ) -> Envelope:
        """Ask the broker, and return its reply for the caller to `read`.

        Raises Rejected if it refuses, and OutcomeUnknown if the session ends before the reply.
        """
        self.check()
        await self.wait_up(timeout)
        return await self._exchange(self._requests, request, timeout)

    async def ask_node(
        self, request: BaseRequest, timeout: float | None = REQUEST_TIMEOUT_S
    ) -> Envelope:
        """As `request`, for what the agent answers itself, with or without a broker."""
        self.check()
        if self.node is None:
            raise Unreachable(f"no agent answers at {self.link.url}")
        return await self._exchange(self._node_requests, request, timeout)

    async def _exchange(
        self, pending: PendingReplies, request: BaseRequest, timeout: float | None
    ) -> Envelope:
        request_id = next(self.ids)
        reply: asyncio.Future[Message | Envelope] = self.loop.create_future()
        pending[request_id] = reply
        self.send(replace(request, id=request_id))
        try:
            async with asyncio.timeout(timeout):
                answer = await reply
        except TimeoutError:
            raise OutcomeUnknown(f"{self.link.url} did not reply in time") from None
        finally:
            del pending[request_id]
        if isinstance(answer, messages.ErrorReply):
            raise answer.error()
        if not isinstance(answer, Envelope):
            self.check()
            raise OutcomeUnknown(f"the connection to {self.link.url} broke before the reply")
        return answer

    def _on_message(self, message: Message | Envelope) -> None:
        if type(message) is Envelope and message.via is not None:
            if self.relayed:
                self.relayed(message)
        elif (message_id := getattr(message, "id", None)) is not None:
            self._route(message_id, message)
        elif handler := self.by_type.get(type(message)):
            handler(message)

    def _route(self, message_id: int, message: Message | Envelope) -> None:
        if handler := self.by_id.get(message_id):
            handler(message)
        elif reply := self._requests.get(message_id) or self._node_requests.get(message_id):
            if not reply.done():
                reply.set_result(message)
        elif isinstance(message, messages.Subscribed | messages.ChangeBatch):
            # Asked for in an earlier session, and passed on by an agent in this one.
            self.send(messages.CancelStream(message_id))

    def _set_clock(self, message: messages.Pong | messages.Welcome) -> None:
        self._offset_s = message.time - time.monotonic()

    def _on_welcome(self, welcome: messages.Welcome) -> None:
        self._end_session()
        self._set_clock(welcome)
        self.welcome, self.up = welcome, True
        self._notify()

    def _on_agent_greeting(self, greeting: messages.AgentGreeting) -> None:
        self.link.failures[self.link.url] = "the agent answers, but it has no broker"
        self.node = greeting
        self.on_node_change()

    def _on_link_end(self) -> None:
        self._end_session()
        if self.node is not None:
            self.node = None
            _fail_requests(self._node_requests)
            self.on_node_change()

    def _end_session(self) -> None:
        if self.up:
            self.up = False
            self._notify()

    def _notify(self) -> None:
        """Tell all who wait or listen that the session has started or ended."""
        self._changed.set()
        self._changed = asyncio.Event()
        if not self.up:
            _fail_requests(self._requests)
        for listener in list(self.listeners):
            if self.up:
                listener.session_started()
            else:
                listener.session_ended()


def _fail_requests(requests: PendingReplies) -> None:
    for reply in requests.values():
        if not reply.done():
            reply.set_result(messages.Away())


def _program_name() -> str:
    name = Path(sys.argv[0]).stem if sys.argv else ""
    return name[:64] if name.isprintable() and name.strip("-") and name[0] != "-" else "python"

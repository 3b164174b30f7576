"""The SDK for programs without asyncio: the same bus, driven by a thread of its own."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import logging
import multiprocessing.util
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Generic, Self, TypeVar

from ftbus.arguments import checked_timeout
from ftbus.client.bus import CONNECT_TIMEOUT_S, PUBLISH_TIMEOUT_S, Bus, connect, listed_drafts
from ftbus.client.declared import Declarations, DeclaredEvents
from ftbus.client.subscription import Start, Subscription
from ftbus.client.watch import Change, Watch
from ftbus.errors import BusError
from ftbus.events.event import ConditionKey, Draft, Event, Severity

log = logging.getLogger(__name__)

T = TypeVar("T")
S = TypeVar("S", Subscription, Watch)
Opener = Callable[[], contextlib.AbstractAsyncContextManager[Bus]]

_CLOSED = "the connection to the bus is closed"


class _LoopThread:
    """A thread that runs an event loop with a connected `Bus`, for one process."""

    def __init__(self, opener: Opener) -> None:
        self._pid = os.getpid()
        self._started: concurrent.futures.Future[Bus] = concurrent.futures.Future()
        self._stop_lock = threading.RLock()  # no call is handed to a loop that is stopping
        self._stopping = False
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(opener)), name="ftbus", daemon=True
        )
        self._thread.start()
        self.bus = self._started.result()

    async def _serve(self, opener: Opener) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        try:
            async with opener() as bus:
                self._started.set_result(bus)
                await self._stop.wait()
        except Exception as error:
            self._started.set_exception(error)

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run a coroutine function in the loop, and wait for its result."""

        async def run() -> T:
            return await work()

        if os.getpid() != self._pid:
            raise BusError("this was opened before a fork; open it again in the child")
        with self._stop_lock:
            if self._stopping:
                raise BusError(_CLOSED)
            result = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return result.result()
        except concurrent.futures.CancelledError:
            raise BusError(_CLOSED) from None
        finally:
            result.cancel()  # after Ctrl-C

    def stop(self) -> None:
        with self._stop_lock:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()


class _BlockingStream(Generic[S, T]):
    """Gives a subscription or a watch `with` and `for`, by running each step in its thread."""

    def __init__(self, thread: _LoopThread, stream: S) -> None:
        self._thread = thread
        self._stream: S = stream

    def __enter__(self) -> Self:
        self._thread.call(self._stream.__aenter__)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BusError):
            self._thread.call(self._stream.__aexit__)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item = self.get()
        if item is None:
            raise StopIteration
        return item

    def get(self, timeout: float | None = None) -> T | None:
        """Return the next item, or None if there is none within `timeout` seconds."""
        timeout = checked_timeout(timeout)

        async def take() -> Any:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    return await anext(self._stream, None)

        item: T | None = self._thread.call(take)
        return item


class BlockingSubscription(_BlockingStream[Subscription, Event]):
    """A `Subscription` for programs without asyncio, from `BlockingBus.subscribe`."""

    def ack(self, event: Event) -> None:
        self._thread.call(lambda: self._stream.ack(event))


class BlockingWatch(_BlockingStream[Watch, Change]):
    """A `Watch` for programs without asyncio, from `BlockingBus.watch`."""

    @property
    def open(self) -> Mapping[ConditionKey, Event]:
        """A copy of the open conditions."""

        async def copy() -> Mapping[ConditionKey, Event]:
            return dict(self._stream.open)

        return self._thread.call(copy)


class BlockingBus:
    """A `Bus` for programs without asyncio, from `connect_blocking`.

    Threads may share it. A forked child gets a connection of its own when it first uses it.
    """

    def __init__(self, opener: Callable[..., Any], timeout: float | None) -> None:
        self._opener = opener
        self._lock = threading.RLock()
        self._closed = False
        self._thread: _LoopThread | None = _LoopThread(partial(opener, timeout=timeout))
        _open_buses.add(self)
        _close_at_exit_of_worker(os.getpid())

    def _ensure_thread(self) -> _LoopThread:
        """Return the thread. In a forked child, which inherits none, start one first."""
        with self._lock:
            if self._closed:
                raise BusError(_CLOSED)
            if self._thread is None:
                self._thread = _LoopThread(partial(self._opener, timeout=0))
                _close_at_exit_of_worker(os.getpid())
            return self._thread

    @property
    def connected(self) -> bool:
        return self._thread is not None and self._thread.bus.connected

    def publish(
        self, space: str, name: str, severity: Severity | str = Severity.INFO, **options: Any
    ) -> Event:
        """As `Bus.publish`."""
        thread = self._ensure_thread()
        return thread.call(lambda: thread.bus.publish(space, name, severity, **options))

    def send(self, draft: Draft, *, timeout: float | None = PUBLISH_TIMEOUT_S) -> Event:
        """As `Bus.send`."""
        thread = self._ensure_thread()
        return thread.call(lambda: thread.bus.send(draft, timeout=timeout))

    def send_batch(
        self, drafts: Iterable[Draft], *, timeout: float | None = PUBLISH_TIMEOUT_S
    ) -> list[Event]:
        """As `Bus.send_batch`."""
        listed = listed_drafts(drafts)  # here, since a generator may block, or use this bus
        thread = self._ensure_thread()
        return thread.call(lambda: thread.bus.send_batch(listed, timeout=timeout))

    def publish_nowait(
        self, space: str, name: str, severity: Severity | str = Severity.INFO, **fields: Any
    ) -> bool:
        """As `Bus.publish_nowait`: it never waits for the bus, and never raises."""
        try:
            return self._ensure_thread().bus.publish_nowait(space, name, severity, **fields)
        except Exception as error:
            log.warning("an event was not published: %s", error)
            return False

    def declare(self, space: str, events: Declarations) -> DeclaredEvents[Event]:
        """As `Bus.declare`."""
        return DeclaredEvents(self.publish, space, events)

    def subscribe(
        self,
        filter: str = "",
        *,
        start: Start = "now",
        durable: str | None = None,
        follow: bool = True,
    ) -> BlockingSubscription:
        """As `Bus.subscribe`, with `with` and `for`, and `get(timeout)`."""
        thread = self._ensure_thread()
        stream = thread.bus.subscribe(filter, start=start, durable=durable, follow=follow)
        return BlockingSubscription(thread, stream)

    def watch(self, filter: str = "") -> BlockingWatch:
        """As `Bus.watch`, with `with` and `for`, and `get(timeout)`."""
        thread = self._ensure_thread()
        return BlockingWatch(thread, thread.bus.watch(filter))

    def close(self) -> None:
        """Wait up to 5 s for events of `publish_nowait`, and disconnect. Also done at exit."""
        with self._lock:
            self._closed = True
        if self._thread is not None:
            self._thread.stop()
        _open_buses.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect_blocking(
    url: str | Sequence[str] | None = None,
    *,
    credentials: str | os.PathLike[str] | None = None,
    name: str | None = None,
    role: str | None = None,
    timeout: float | None = CONNECT_TIMEOUT_S,
) -> BlockingBus:
    """As `connect`, for programs without asyncio."""
    opener = partial(connect, url, credentials=credentials, name=name, role=role)
    return BlockingBus(opener, timeout)


_open_buses: set[BlockingBus] = set()
# Finalizing a parent's loop in the child would unregister the parent's sockets: they share epoll.
_inherited: list[_LoopThread | None] = []


def _forget_threads_after_fork() -> None:
    for bus in _open_buses:
        _inherited.append(bus._thread)
        bus._thread, bus._lock = None, threading.RLock()


def _close_all() -> None:
    for bus in list(_open_buses):
        bus.close()


@cache
def _close_at_exit_of_worker(pid: int) -> None:
    """Close the buses at exit in a child of multiprocessing too, which skips atexit."""
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


os.register_at_fork(after_in_child=_forget_threads_after_fork)
atexit.register(_close_all)

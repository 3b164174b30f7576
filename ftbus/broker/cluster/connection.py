"""This module connects to one NATS server at a time, and moves to the next after any failure.

nats-py's own reconnecting is off: it takes minutes to notice a server that has fallen silent.
"""

import asyncio
import contextlib
import ssl
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client

from ftbus.broker.cluster.settings import JetStreamSettings
from ftbus.errors import BusError

T = TypeVar("T")

CALL_S = 5.0
_CLOSE_S = 1.0
# A server whose handshake times out is skipped this often, since each try costs a whole time-out.
_SKIPS_AFTER_TIMEOUT = 3


class Unavailable(BusError):
    """The broker cannot serve for now. It tries again for as long as it takes."""


class FatalError(BusError):
    """The stream or the settings are wrong in a way that only an operator can mend.

    A server that is out of date can say so wrongly, so a broker asks others before it gives up.
    """


class NatsConnection:
    """This holds the current NATS client, and the order in which the servers are tried.

    It connects at the first call after each failure, and then awaits `on_connect`.
    """

    def __init__(
        self,
        settings: JetStreamSettings,
        on_connect: Callable[[Client], Awaitable[None]] | None = None,
    ) -> None:
        self.settings = settings
        self._on_connect = on_connect
        self._urls = deque(settings.urls)
        self._client: Client | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._last_error = ""
        self._handshake_done = False
        self._skips_left: Counter[str] = Counter()

    @property
    def url(self) -> str:
        return self._urls[0]

    def fork(self) -> "NatsConnection":
        """Make a separate connection, which tries this one's server first."""
        return NatsConnection(replace(self.settings, urls=tuple(self._urls)))

    async def call(
        self, action: Callable[[Client], Coroutine[Any, Any, T]], timeout_s: float | None = CALL_S
    ) -> T:
        """Run `action` on a connected client. Only one call may run at a time.

        It raises Unavailable or FatalError in place of nats-py's errors.
        """

        async def connected() -> T:
            return await action(self._client or await self._connect())

        # In a task of its own, since nats-py can swallow a cancellation.
        task = asyncio.create_task(connected())
        try:
            await asyncio.wait([task], timeout=timeout_s)
            if not task.done() or task.cancelled():
                raise TimeoutError
            return task.result()
        except (OSError, nats.errors.Error) as error:
            failure = self._translate(error)
            if isinstance(error, TimeoutError) and not self._handshake_done:
                self._skips_left[self.url] = _SKIPS_AFTER_TIMEOUT
            self.try_next_server()
            raise failure from None
        except asyncio.CancelledError:
            self.try_next_server()
            raise
        finally:
            abandon(task)

    def _translate(self, error: Exception) -> BusError:
        """Say what one of nats-py's errors means for an operator, and whether waiting can help."""
        text = getattr(error, "strerror", None) or str(error).removeprefix("nats: ")
        if "authorization violation" in text.lower():
            return FatalError(f"{self.url} refuses this broker; check --jetstream-credentials")
        if isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError):
            return FatalError(
                f"TLS with {self.url} failed ({text}); check --jetstream-ca and --jetstream-cert"
            )
        if isinstance(error, nats.errors.NoRespondersError):
            text = "the stream has no leader, or JetStream is off"
        elif isinstance(error, TimeoutError | nats.errors.NoServersError):
            text = self._last_error or "no answer from the server, or from its quorum"
        return Unavailable(f"{self.url}: {text}")

    async def _connect(self) -> Client:
        async def on_error(error: Exception) -> None:
            if self._client is client:
                self._last_error = str(error)  # the cause, which nats-py does not raise

        client = self._client = Client()
        self._handshake_done = False
        await client.connect(
            self.url,
            name="ftbus",
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            error_cb=on_error,
            tls=self.settings.tls,
            **self.settings.login,
        )
        self._handshake_done = True
        if self._on_connect:
            await self._on_connect(client)
        return client

    def try_next_server(self) -> None:
        """Close the client in the background, so that the next call goes to the next server."""
        client, self._client, self._last_error = self._client, None, ""
        if client:
            self._urls.rotate(-1)
            while self._skips_left[self.url]:
                self._skips_left[self.url] -= 1
                self._urls.rotate(-1)
            self._closing.add(task := asyncio.create_task(_close(client)))
            task.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        self.try_next_server()
        if self._closing:
            await asyncio.wait(self._closing)


async def _close(client: Client) -> None:
    with contextlib.suppress(Exception):  # it may be in any state, even half connected
        await asyncio.wait_for(client.close(), _CLOSE_S)


def abandon(task: asyncio.Task[Any]) -> None:
    """Cancel a task without waiting for it, and ignore how it ends."""
    task.cancel()
    task.add_done_callback(lambda _: task.cancelled() or task.exception())

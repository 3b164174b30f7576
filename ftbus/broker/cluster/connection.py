"""One connection to NATS at a time. After any failure, the next call tries the next server.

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
# A server that does not even greet would use up a whole time-out at each of its turns.
_TURNS_MISSED = 3


class Interrupted(BusError):
    """The broker cannot serve for now. It tries again for as long as it takes."""


class Broken(BusError):
    """Something that only an operator can mend, unless a server that is out of date said it."""


class Connection:
    def __init__(
        self,
        settings: JetStreamSettings,
        prepare: Callable[[Client], Awaitable[None]] | None = None,
    ) -> None:
        self.settings = settings
        self._prepare = prepare
        self._urls = deque(settings.urls)
        self._client: Client | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._complaint = ""
        self._greeted = False
        self._turns_to_miss: Counter[str] = Counter()

    @property
    def url(self) -> str:
        return self._urls[0]

    def fork(self) -> "Connection":
        """Another connection, which tries this one's server first."""
        return Connection(replace(self.settings, urls=tuple(self._urls)))

    async def call(
        self, action: Callable[[Client], Coroutine[Any, Any, T]], timeout_s: float | None = CALL_S
    ) -> T:
        """One at a time. Raises Interrupted or Broken in place of nats-py's errors."""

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
            failure = self._explain(error)
            if isinstance(error, TimeoutError) and not self._greeted:
                self._turns_to_miss[self.url] = _TURNS_MISSED
            self.move_on()
            raise failure from None
        except asyncio.CancelledError:
            self.move_on()
            raise
        finally:
            abandon(task)

    def _explain(self, error: Exception) -> BusError:
        text = getattr(error, "strerror", None) or str(error).removeprefix("nats: ")
        if "authorization violation" in text.lower():
            return Broken(f"{self.url} refuses this broker; check --jetstream-credentials")
        if isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError):
            return Broken(
                f"TLS with {self.url} failed ({text}); check --jetstream-ca and --jetstream-cert"
            )
        if isinstance(error, nats.errors.NoRespondersError):
            text = "the stream has no leader, or JetStream is off"
        elif isinstance(error, TimeoutError | nats.errors.NoServersError):
            text = self._complaint or "no answer from the server, or from its quorum"
        return Interrupted(f"{self.url}: {text}")

    async def _connect(self) -> Client:
        async def complain(error: Exception) -> None:
            if self._client is client:
                self._complaint = str(error)  # the cause, which nats-py does not raise

        client = self._client = Client()
        self._greeted = False
        await client.connect(
            self.url,
            name="ftbus",
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            error_cb=complain,
            tls=self.settings.tls,
            **self.settings.login,
        )
        self._greeted = True
        if self._prepare:
            await self._prepare(client)
        return client

    def move_on(self) -> None:
        client, self._client, self._complaint = self._client, None, ""
        if client:
            self._urls.rotate(-1)
            while self._turns_to_miss[self.url]:
                self._turns_to_miss[self.url] -= 1
                self._urls.rotate(-1)
            self._closing.add(task := asyncio.create_task(_close(client)))
            task.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        self.move_on()
        if self._closing:
            await asyncio.wait(self._closing)


async def _close(client: Client) -> None:
    with contextlib.suppress(Exception):  # it may be in any state, even half connected
        await asyncio.wait_for(client.close(), _CLOSE_S)


def abandon(task: asyncio.Task[Any]) -> None:
    """Cancel it without waiting, and take no interest in how it ends."""
    task.cancel()
    task.add_done_callback(lambda _: task.cancelled() or task.exception())

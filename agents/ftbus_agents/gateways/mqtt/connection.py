"""A connection to the MQTT server on which an acknowledgement means what it says.

aiomqtt 2 acknowledges a message as it arrives, takes a refusing PUBACK for a success, and keeps
callers waiting after the connection has broken. Its hooks into paho are private, so all that
touches them is in this file.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import aiomqtt
from aiomqtt import MqttError
from paho.mqtt.client import MQTTMessage
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from ftbus.errors import InvalidInput, first_cause
from ftbus_agents.gateways.mqtt.settings import Server

log = logging.getLogger(__name__)

_KEEPALIVE_S = 15
_REPLY_S = 30
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_MOST_IN_FLIGHT = 256
# Mosquitto drops what its queue cannot hold, and what is in flight does not count against that.
_RECEIVE_MAXIMUM = 65535
_NEVER_EXPIRES = 0xFFFFFFFF
_LARGEST_PACKET_BYTES = 2**28
_HEADER_BYTES = 10
_UNEXPLAINED = (
    "the server hung up or fell silent (if it is running, look for another bridge with this "
    "--name, or a message_size_limit)"
)

# paho would repeat each failure at each attempt; `stay_connected` says it once.
_UNHEARD = logging.Logger(__name__, logging.CRITICAL)

T = TypeVar("T")
Receipt = asyncio.Future[ReasonCode]


class Link(aiomqtt.Client):
    """One MQTT 5 connection, never reused. However it ends, the server publishes its will."""

    def __init__(
        self, server: Server, identifier: str, *, persistent: bool, will: aiomqtt.Will | None = None
    ) -> None:
        wishes = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        wishes.ReceiveMaximum = _RECEIVE_MAXIMUM
        wishes.SessionExpiryInterval = _NEVER_EXPIRES if persistent else 0
        super().__init__(
            server.address.host,
            server.address.port,
            username=server.username,
            password=server.read_password(),
            tls_context=server.read_tls(),
            identifier=identifier,
            protocol=aiomqtt.ProtocolVersion.V5,
            clean_start=not persistent,
            properties=wishes,
            will=will,
            keepalive=_KEEPALIVE_S,
            max_inflight_messages=0,  # no limit of paho's: `send` keeps the server's
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            logger=_UNHEARD,
        )
        self._client.manual_ack_set(True)
        self.inbox: asyncio.Queue[MQTTMessage] = asyncio.Queue()
        self._receipts: dict[int, Receipt] = {}
        self._window = asyncio.Semaphore(0)
        self._packet_bytes = _LARGEST_PACKET_BYTES

    def room_bytes(self, topic: str) -> int:
        """The largest body that the server takes on this topic."""
        return self._packet_bytes - _HEADER_BYTES - len(topic.encode())

    async def send(self, topic: str, body: bytes, *, retain: bool = False) -> Receipt:
        """Publish at QoS 1, in the order of the calls. Give the receipt to `confirm`."""
        await self._window.acquire()
        receipt: Receipt = self._loop.create_future()
        self._receipts[self._client.publish(topic, body, 1, retain).mid] = receipt
        return receipt

    async def deliver(self, topic: str, body: bytes, *, retain: bool = False) -> None:
        await confirm(topic, await self.send(topic, body, retain=retain))

    async def listen(self, pattern: str) -> None:
        """Retained messages come only if the session did not have this subscription yet."""
        options = SubscribeOptions(qos=1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        (answer,) = await self.subscribe(pattern, options=options)
        if isinstance(answer, ReasonCode) and answer.is_failure:
            raise MqttError(f"the server refused a subscription to {pattern}: {answer}")

    def acknowledge(self, message: MQTTMessage) -> None:
        self._client.ack(message.mid, message.qos)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """If the connection breaks, the block is cancelled and MqttError raised, in a group."""
        try:
            await self.__aenter__()
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(self._raise_when_lost())
                yield
                watching.cancel()
        finally:
            self._close()

    async def _raise_when_lost(self) -> NoReturn:
        await asyncio.wait([self._disconnected])
        error = self._disconnected.exception()
        raise MqttError(f"the connection ended: {error or 'the server closed it'}")

    def _close(self) -> None:
        self._client.on_disconnect = None
        if self._disconnected.done():
            self._disconnected.exception()  # or asyncio would log it as never retrieved
        # The goodbye follows the last acknowledgements out, without waiting for a dead server.
        self._client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
        self._client.loop_write()
        self._client._sock_close()

    async def _wait_for(self, fut: Awaitable[T], timeout: float | None) -> T:
        """aiomqtt uses `asyncio.wait_for`, which in Python 3.11 can swallow a cancellation."""
        try:
            async with asyncio.timeout(_REPLY_S):
                return await fut
        except TimeoutError:
            raise MqttError(f"the server did not answer within {_REPLY_S} s") from None

    def _on_connect(
        self, client: Any, userdata: Any, flags: Any, reason_code: Any, properties: Any = None
    ) -> None:
        allowed = getattr(properties, "ReceiveMaximum", _MOST_IN_FLIGHT)
        self._window = asyncio.Semaphore(min(allowed, _MOST_IN_FLIGHT))
        self._packet_bytes = getattr(properties, "MaximumPacketSize", _LARGEST_PACKET_BYTES)
        super()._on_connect(client, userdata, flags, reason_code, properties)

    def _on_disconnect(
        self, client: Any, userdata: Any, flags: Any, reason_code: Any, properties: Any = None
    ) -> None:
        if not self._connected.done():
            hint = "does it want TLS (mqtts://), or a client certificate that it trusts?"
            self._connected.set_exception(MqttError(f"the server hung up at once; {hint}"))
        elif not self._disconnected.done():
            explained = flags.is_disconnect_packet_from_server
            self._disconnected.set_exception(MqttError(reason_code if explained else _UNEXPLAINED))

    def _on_publish(
        self, client: Any, userdata: Any, mid: int, reason_code: Any, properties: Any
    ) -> None:
        self._window.release()
        if not (receipt := self._receipts.pop(mid)).done():
            receipt.set_result(reason_code)

    def _on_message(self, client: Any, userdata: Any, message: MQTTMessage) -> None:
        self.inbox.put_nowait(message)

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        def register() -> None:
            if client.socket() is sock:  # aiomqtt's own would register one that has just closed
                self._loop.add_writer(sock.fileno(), client.loop_write)

        self._loop.call_soon_threadsafe(register)


async def confirm(topic: str, receipt: Receipt) -> None:
    """Wait for the server's PUBACK. Raises MqttError if it is a refusal."""
    if (answer := await receipt).is_failure:
        raise MqttError(f"the server refused a message on {topic}: {answer}")


async def stay_connected(label: str, session: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
    """Run `session`, which opens a link, again each time that it fails."""
    pause_s, last_trouble = _FIRST_PAUSE_S, None
    while True:
        began = time.monotonic()
        try:
            await _run_apart(session())
        except* (MqttError, InvalidInput) as failures:  # the latter: a secret's file is unreadable
            if time.monotonic() - began > _LONGEST_PAUSE_S:
                pause_s, last_trouble = _FIRST_PAUSE_S, None
            if (trouble := str(first_cause(failures))) != last_trouble:
                log.warning("%s: %s; trying again", label, trouble)
            last_trouble = trouble
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


async def _run_apart(session: Coroutine[Any, Any, None]) -> None:
    """A task group that fails as it is cancelled raises only the failure, and we would retry."""
    task = asyncio.create_task(session)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        raise
    task.result()

"""One connection to the MQTT server, made by running paho-mqtt on the asyncio event loop.

The bridge uses paho directly because its promise of at-least-once delivery needs three things
that aiomqtt 2 does not offer: to acknowledge a message only after the bus has stored it, to see
that a PUBACK is a refusal, and to stop waiting as soon as the connection breaks.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

from paho.mqtt.client import Client, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from ftbus_agents.gateways.mqtt.settings import ServerSettings

_KEEPALIVE_S = 15
_REPLY_TIMEOUT_S = 30
_MAX_IN_FLIGHT = 256
# Mosquitto drops what its queue cannot hold, and what is in flight does not count against that.
_RECEIVE_MAXIMUM = 65535
_NEVER_EXPIRES = 0xFFFFFFFF
_MAX_PACKET_BYTES = 2**28
_HEADER_BYTES = 10
_HUNG_UP_AT_ONCE = (
    "the server hung up at once; does it want TLS (mqtts://), or a client certificate that it "
    "trusts?"
)
_UNEXPLAINED = (
    "the server hung up or fell silent (if it is running, look for another bridge with this "
    "--name, or a message_size_limit)"
)

# The server's answer to one packet, such as the PUBACK for a message.
PendingReply = asyncio.Future[ReasonCode]


class MqttError(Exception):
    """The connection failed, or the server refused something. The bridge connects again."""


class MqttConnection:
    """One MQTT 5 connection, which is never reused. However it ends, the server sends its will.

    It holds the replies that the server still owes, by packet id, and in `inbox` the messages that
    have come. paho calls the `_on_*` methods in the event loop, while it reads or writes.
    """

    def __init__(self, server: ServerSettings, client_id: str, *, persistent: bool) -> None:
        self.inbox: asyncio.Queue[MQTTMessage] = asyncio.Queue()
        self._address = server.address
        self._persistent = persistent
        self._loop = asyncio.get_running_loop()
        self._connack: PendingReply = self._loop.create_future()
        self._replies: dict[int | None, PendingReply] = {}
        self._why_ended: asyncio.Future[str] = self._loop.create_future()
        # The server's CONNACK sets these two limits.
        self._window = asyncio.Semaphore(0)
        self._packet_bytes = _MAX_PACKET_BYTES
        self._client = Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=MQTTv5, manual_ack=True
        )
        self._client.max_inflight_messages = 0  # no limit of paho's, since `_window` is the limit
        self._client.username_pw_set(server.username, server.read_password())
        if tls := server.read_tls():
            self._client.tls_set_context(tls)

    def set_will(self, topic: str, body: bytes) -> None:
        """Before opening, name the message that the server retains when the connection ends."""
        self._client.will_set(topic, body, qos=1, retain=True)

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Connect for the length of the block.

        If the connection breaks, the block is cancelled, and MqttError is raised in a group.
        """
        await self._connect()
        try:
            async with asyncio.TaskGroup() as tasks:
                keeping_alive = tasks.create_task(self._keep_alive())
                await _in_time(self._connack)
                yield
                keeping_alive.cancel()
        finally:
            self._close()

    def max_body_bytes(self, topic: str) -> int:
        """Return the size of the largest body that the server takes on this topic."""
        return self._packet_bytes - _HEADER_BYTES - len(topic.encode())

    async def publish(self, topic: str, body: bytes, *, retain: bool = False) -> PendingReply:
        """Send a message at QoS 1, in the order of the calls. Give the result to `confirm`."""
        await self._window.acquire()
        return self._expect_reply(self._client.publish(topic, body, 1, retain).mid)

    async def subscribe(self, pattern: str) -> None:
        """Subscribe at QoS 1. Retained messages come only if the session had not subscribed yet."""
        options = SubscribeOptions(qos=1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        _, packet_id = self._client.subscribe(pattern, options=options)
        if (answer := await _in_time(self._expect_reply(packet_id))).is_failure:
            raise MqttError(f"the server refused a subscription to {pattern}: {answer}")

    async def unsubscribe(self, patterns: list[str]) -> None:
        _, packet_id = self._client.unsubscribe(patterns)
        await _in_time(self._expect_reply(packet_id))

    def acknowledge(self, message: MQTTMessage) -> None:
        self._client.ack(message.mid, message.qos)

    async def _connect(self) -> None:
        """Open the socket and send CONNECT, and then hand the socket to the event loop."""
        client = self._client
        properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        properties.ReceiveMaximum = _RECEIVE_MAXIMUM
        properties.SessionExpiryInterval = _NEVER_EXPIRES if self._persistent else 0
        try:
            # This blocks, for DNS, TCP and TLS. No callback is set yet, so none runs in the thread.
            await asyncio.to_thread(
                client.connect, self._address.host, self._address.port, _KEEPALIVE_S,
                clean_start=not self._persistent, properties=properties,
            )  # fmt: skip
        except OSError as error:
            raise MqttError(error) from None
        if not isinstance(sock := client.socket(), socket.socket):
            raise MqttError(_HUNG_UP_AT_ONCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_publish = self._on_puback
        client.on_subscribe = client.on_unsubscribe = self._on_suback
        client.on_message = lambda _client, _data, message: self.inbox.put_nowait(message)
        client.on_socket_register_write = self._on_output_waiting
        client.on_socket_unregister_write = self._on_output_sent
        client.on_socket_close = self._on_socket_close
        self._loop.add_reader(sock, self._run_io, self._read)
        if client.want_write():
            self._on_output_waiting(client, None, sock)

    def _run_io(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:  # paho raises whatever a malformed packet leads to
            _resolve(self._why_ended, f"the connection ended: {error}")

    def _read(self) -> None:
        self._client.loop_read()
        # Bytes that TLS has already decrypted do not make the socket readable again.
        while isinstance(sock := self._client.socket(), ssl.SSLSocket) and sock.pending():
            self._client.loop_read()

    async def _keep_alive(self) -> NoReturn:
        """Let paho send its pings and miss their answers, and raise when the connection ends."""
        while not self._why_ended.done():
            self._client.loop_misc()
            await asyncio.wait([self._why_ended], timeout=1)
        raise MqttError(self._why_ended.result())

    def _close(self) -> None:
        """Send DISCONNECT after the last acknowledgements, but never wait for a dead server."""
        client = self._client
        client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
        client.loop_write()
        if sock := client.socket():  # paho closes it only if all could be written
            client.on_socket_close = client.on_socket_unregister_write = None
            self._loop.remove_reader(sock)
            self._loop.remove_writer(sock)
            sock.close()

    def _expect_reply(self, packet_id: int | None) -> PendingReply:
        # The id is None if the connection has just ended, and `opened` then cancels the waiter.
        self._replies[packet_id] = self._loop.create_future()
        return self._replies[packet_id]

    def _on_output_waiting(self, client: Client, data: Any, sock: Any) -> None:
        self._loop.add_writer(sock, self._run_io, client.loop_write)

    def _on_output_sent(self, client: Client, data: Any, sock: Any) -> None:
        self._loop.remove_writer(sock)

    def _on_socket_close(self, client: Client, data: Any, sock: Any) -> None:
        self._loop.remove_reader(sock)

    def _on_connect(self, client: Client, data: Any, flags: Any, answer: Any, limits: Any) -> None:
        allowed = getattr(limits, "ReceiveMaximum", _MAX_IN_FLIGHT)
        self._window = asyncio.Semaphore(min(allowed, _MAX_IN_FLIGHT))
        self._packet_bytes = getattr(limits, "MaximumPacketSize", _MAX_PACKET_BYTES)
        if answer.is_failure:
            _resolve(self._why_ended, f"[code:{answer.value}] {answer}")
        else:
            _resolve(self._connack, answer)

    def _on_disconnect(self, client: Client, data: Any, flags: Any, reason: Any, _: Any) -> None:
        cause = reason if flags.is_disconnect_packet_from_server else _UNEXPLAINED
        why = f"the connection ended: {cause}" if self._connack.done() else _HUNG_UP_AT_ONCE
        _resolve(self._why_ended, why)

    def _on_puback(self, client: Client, data: Any, mid: int, answer: ReasonCode, _: Any) -> None:
        self._window.release()
        _resolve(self._replies.pop(mid), answer)

    def _on_suback(self, client: Client, data: Any, mid: int, answers: Any, _: Any) -> None:
        _resolve(self._replies.pop(mid), answers[0])


def _resolve(future: asyncio.Future[Any], result: object) -> None:
    """Set the result, unless there is one already or the waiter has been cancelled."""
    if not future.done():
        future.set_result(result)


async def _in_time(reply: PendingReply) -> ReasonCode:
    try:
        async with asyncio.timeout(_REPLY_TIMEOUT_S):
            return await reply
    except TimeoutError:
        raise MqttError(f"the server did not answer within {_REPLY_TIMEOUT_S} s") from None


async def confirm(topic: str, puback: PendingReply) -> None:
    """Wait for the server's PUBACK, and raise MqttError if it is a refusal."""
    if (answer := await puback).is_failure:
        raise MqttError(f"the server refused a message on {topic}: {answer}")

"""This module makes requests to JetStream's API, and turns its errors into exceptions."""

import asyncio
import json
from typing import Any

from msgspec import convert
from nats.aio.client import Client

from ftbus.broker.cluster.connection import CALL_S, FatalError, NatsConnection, Unavailable, abandon
from ftbus.broker.cluster.replies import StreamInfo

Json = dict[str, Any]

_TOO_FEW_SERVERS, _NO_STREAM, _NOT_CLUSTERED = 10005, 10059, 10074
_ASK_AGAIN_S = 0.1


class JetStreamError(Unavailable):
    """JetStream answered with an error, whose number is `code`."""

    def __init__(self, error: Json) -> None:
        super().__init__(f"JetStream says: {error.get('description')}")
        self.code = error.get("err_code")


async def ask(client: Client, subject: str, data: bytes) -> Json:
    """Send a request and return its JSON reply, or raise JetStreamError."""
    reply: Json = json.loads((await client.request(subject, data, timeout=CALL_S)).data)
    if "error" in reply:
        raise JetStreamError(reply["error"])
    return reply


async def api(client: Client, subject: str, request: Json | None) -> Json:
    return await ask(client, f"$JS.API.{subject}", json.dumps(request).encode() if request else b"")


async def _ask_until_answered(client: Client, subject: str, request: Json | None) -> Json:
    """Repeat a request until any copy of it is answered.

    A request that is made during a leader election is never answered, so it must be made again. The
    earlier copies are kept waiting too, in case the server is only slow.
    """
    requests = []
    try:
        while True:
            requests.append(asyncio.create_task(api(client, subject, request)))
            answered, _ = await asyncio.wait(
                requests, timeout=_ASK_AGAIN_S, return_when=asyncio.FIRST_COMPLETED
            )
            if answered:
                return answered.pop().result()
    finally:
        for pending in requests:
            abandon(pending)


async def stream_info(
    connection: NatsConnection, name: str, request: Json | None = None, timeout_s: float = CALL_S
) -> StreamInfo | None:
    """Ask about a stream. Return None if there is no such stream."""
    try:
        info = await connection.call(
            lambda client: _ask_until_answered(client, f"STREAM.INFO.{name}", request), timeout_s
        )
    except JetStreamError as error:
        if error.code == _NO_STREAM:
            return None
        raise
    # Before it is converted, since a server with no leader may know nothing else of the stream.
    if "cluster" in info and not info["cluster"].get("leader"):
        raise Unavailable(f"the stream {name} has no leader")
    return convert(info, StreamInfo)


async def create_stream(connection: NatsConnection, name: str, replicas: int, config: Json) -> None:
    """Make a stream on disk that never drops a message to make room. It is safe to repeat."""
    config = {"name": name, "num_replicas": replicas, "storage": "file", "discard": "new", **config}
    try:
        await connection.call(lambda client: api(client, f"STREAM.CREATE.{name}", config))
    except JetStreamError as error:
        if error.code == _NOT_CLUSTERED:
            raise FatalError(
                f"{connection.url} is a single server, which cannot hold {replicas} replicas; "
                "for a trial give --jetstream-replicas 1"
            ) from None
        if error.code == _TOO_FEW_SERVERS:
            raise Unavailable(
                f"{error}. It takes {replicas} servers that have joined the cluster; if all are "
                "running and this lasts, restart them, since nats-server 2.10 can fail to join"
            ) from None
        raise

"""Requests to JetStream, and what its refusals mean."""

import asyncio
import json
from typing import Any

from nats.aio.client import Client

from ftbus.broker.cluster.connection import CALL_S, Broken, Connection, Interrupted, abandon

Json = dict[str, Any]

_TOO_FEW_SERVERS, _NO_STREAM, _NOT_CLUSTERED = 10005, 10059, 10074
_ASK_AGAIN_S = 0.1


class Refused(Interrupted):
    """JetStream answered with an error."""

    def __init__(self, error: Json) -> None:
        super().__init__(f"JetStream says: {error.get('description')}")
        self.code = error.get("err_code")


async def ask(client: Client, subject: str, data: bytes) -> Json:
    reply: Json = json.loads((await client.request(subject, data, timeout=CALL_S)).data)
    if "error" in reply:
        raise Refused(reply["error"])
    return reply


async def api(client: Client, subject: str, request: Json | None) -> Json:
    return await ask(client, f"$JS.API.{subject}", json.dumps(request).encode() if request else b"")


async def _ask_until_answered(client: Client, subject: str, request: Json | None) -> Json:
    """A question put during an election is never answered. Nor is a slow one given up."""
    questions = []
    try:
        while True:
            questions.append(asyncio.create_task(api(client, subject, request)))
            answered, _ = await asyncio.wait(
                questions, timeout=_ASK_AGAIN_S, return_when=asyncio.FIRST_COMPLETED
            )
            if answered:
                return answered.pop().result()
    finally:
        for question in questions:
            abandon(question)


async def stream_info(
    connection: Connection, name: str, request: Json | None = None, timeout_s: float = CALL_S
) -> Json | None:
    """None if there is no such stream."""
    try:
        info = await connection.call(
            lambda client: _ask_until_answered(client, f"STREAM.INFO.{name}", request), timeout_s
        )
    except Refused as error:
        if error.code == _NO_STREAM:
            return None
        raise
    if "cluster" in info and not info["cluster"].get("leader"):
        raise Interrupted(f"the stream {name} has no leader")
    return info


async def create_stream(connection: Connection, name: str, replicas: int, config: Json) -> None:
    """On disk, and never dropping a message to make room. Asking twice does no harm."""
    config = {"name": name, "num_replicas": replicas, "storage": "file", "discard": "new", **config}
    try:
        await connection.call(lambda client: api(client, f"STREAM.CREATE.{name}", config))
    except Refused as error:
        if error.code == _NOT_CLUSTERED:
            raise Broken(
                f"{connection.url} is a single server, which cannot hold {replicas} replicas; "
                "for a trial give --jetstream-replicas 1"
            ) from None
        if error.code == _TOO_FEW_SERVERS:
            raise Interrupted(
                f"{error}. It takes {replicas} servers that have joined the cluster; if all are "
                "running and this lasts, restart them, since nats-server 2.10 can fail to join"
            ) from None
        raise

"""What a serving broker does now and then: it warns of what is unsafe, and stores snapshots."""

import asyncio
import contextlib
import json
import logging
from pathlib import Path

from nats.aio.client import Client
from nats.aio.msg import Msg

from ftbus.broker.backups import copy_store
from ftbus.broker.cluster import members, safety
from ftbus.broker.cluster.connection import CALL_S, Connection
from ftbus.broker.cluster.jetstream import Json
from ftbus.broker.cluster.snapshots import Snapshots
from ftbus.broker.cluster.stream import Stream
from ftbus.broker.replica import Replica

log = logging.getLogger(__name__)

# deploy/nats/nats.conf lets the brokers ask this, which is otherwise the system account's.
_ALL_SERVERS = "$SYS.REQ.SERVER.PING.VARZ"
_FIRST_ANSWER_S = 10.0
_SURVEY_S = 1.0  # for the other servers, once one has answered
_LEAST_MESSAGE_BYTES = 4096  # what a small message counts as, for the time that it takes to replay


class Upkeep:
    def __init__(self, stream: Stream, store: Path, snapshot_bytes: int) -> None:
        self._stream = stream
        self._store = store
        self._snapshot_bytes = snapshot_bytes
        self._surveyed = False
        self._silent_replicas: set[str] = set()

    async def round(self, replica: Replica) -> None:
        # Read now: the term may end, and a snapshot replace its store, at any await.
        due_bytes = max(self._snapshot_bytes, replica.store.used_bytes() // 2)
        async with contextlib.aclosing(self._stream.connection.fork()) as connection:
            if not (info := await self._stream.info(connection)):
                return
            self._check_clock()
            self._check_replicas(info)
            if not self._surveyed:
                for risk in await _survey_risks(connection, info):
                    log.warning("unsafe: %s", risk)
                self._surveyed = True
            # One broker is enough, though two would do no harm.
            if replica.broker == min(members.living(replica.state), default=None):
                await self._snapshot_if_due(Snapshots(connection), info, due_bytes)

    def _check_clock(self) -> None:
        if error_s := self._stream.clock.error_s:
            log.warning("this host's clock is %+.1f s from NATS's; going by NATS's", error_s)

    def _check_replicas(self, info: Json) -> None:
        """Only twice in a row counts: a new leader has not heard from anybody yet."""
        before, self._silent_replicas = self._silent_replicas, safety.silent_replicas(info)
        for name in sorted(before & self._silent_replicas):
            log.warning("unsafe: %s is not replicating the stream; start or restart it", name)

    async def _snapshot_if_due(self, snapshots: Snapshots, info: Json, due_bytes: int) -> None:
        state = info["state"]
        latest = max(await snapshots.positions(), default=0)
        each = max(_LEAST_MESSAGE_BYTES, state["bytes"] // max(1, state["messages"]))
        if (state["last_seq"] - latest) * each < due_bytes:
            return
        outgoing = self._store.with_name("outgoing.db")
        try:
            header = await asyncio.to_thread(copy_store, self._store, outgoing, lambda _: None)
            await snapshots.upload(outgoing, header.position, info["config"]["num_replicas"])
        finally:
            outgoing.unlink(missing_ok=True)
        await snapshots.trim()
        log.info("stored a snapshot at message %d", header.position)


async def _survey_risks(connection: Connection, info: Json) -> list[str]:
    version, servers = await connection.call(_survey, _FIRST_ANSWER_S + CALL_S)
    settings = connection.settings
    return [
        *safety.server_risks(connection.url, version, servers),
        *safety.stream_risks(info["config"]),
        *safety.access_risks(settings.urls, bool(settings.login), bool(settings.tls)),
    ]


async def _survey(client: Client) -> tuple[str, list[Json]]:
    """This server's version, and the VARZ of all that give theirs."""
    servers: list[Json] = []
    any_answer = asyncio.Event()

    async def answered(message: Msg) -> None:
        any_answer.set()
        with contextlib.suppress(ValueError, KeyError):  # "no responders" has no body
            servers.append(json.loads(message.data)["data"])

    subscription = await client.subscribe(client.new_inbox(), cb=answered)
    await client.publish(_ALL_SERVERS, reply=subscription.subject)
    with contextlib.suppress(TimeoutError):  # a user who may not ask hears nothing
        async with asyncio.timeout(_FIRST_ANSWER_S):
            await any_answer.wait()
    await asyncio.sleep(_SURVEY_S)
    version = client.connected_server_version
    return f"{version.major}.{version.minor}.{version.patch}", servers

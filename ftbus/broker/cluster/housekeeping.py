"""This module does a serving broker's periodic work: warnings about NATS, and snapshots."""

import asyncio
import contextlib
import json
import logging
from pathlib import Path

from msgspec import convert
from nats.aio.client import Client
from nats.aio.msg import Msg

from ftbus.broker.backups import copy_store
from ftbus.broker.cluster import members, safety
from ftbus.broker.cluster.connection import CALL_S, NatsConnection
from ftbus.broker.cluster.replies import ServerInfo, StreamInfo
from ftbus.broker.cluster.snapshots import SnapshotStore
from ftbus.broker.cluster.stream import ReplicatedLog
from ftbus.broker.replica import Replica

log = logging.getLogger(__name__)

# deploy/nats/nats.conf lets the brokers ask this, which is otherwise the system account's.
_ALL_SERVERS = "$SYS.REQ.SERVER.PING.VARZ"
_FIRST_ANSWER_S = 10.0
_OTHER_ANSWERS_S = 1.0  # for the other servers, once one has answered
_LEAST_MESSAGE_BYTES = 4096  # what a small message counts as, for the time that it takes to replay


class Housekeeper:
    """This logs what is unsafe about the cluster, and stores a snapshot when one is due.

    It remembers whether NATS's configuration has been checked, which is done only once, and which
    replicas were silent at its last run.
    """

    def __init__(self, stream: ReplicatedLog, store: Path, snapshot_bytes: int) -> None:
        self._stream = stream
        self._store = store
        self._snapshot_bytes = snapshot_bytes
        self._config_checked = False
        self._silent_replicas: set[str] = set()

    async def run_once(self, replica: Replica) -> None:
        # Read now: the term may end, and a snapshot replace its store, at any await.
        due_bytes = max(self._snapshot_bytes, replica.store.used_bytes() // 2)
        async with contextlib.aclosing(self._stream.connection.fork()) as connection:
            if not (info := await self._stream.info(connection)):
                return
            self._check_clock()
            self._check_replicas(info)
            if not self._config_checked:
                for risk in await _config_risks(connection, info):
                    log.warning("unsafe: %s", risk)
                self._config_checked = True
            # One broker is enough, though two would do no harm.
            if replica.broker == min(members.living(replica.state), default=None):
                await self._snapshot_if_due(SnapshotStore(connection), info, due_bytes)

    def _check_clock(self) -> None:
        if error_s := self._stream.clock.error_s:
            log.warning("this host's clock is %+.1f s from NATS's; going by NATS's", error_s)

    def _check_replicas(self, info: StreamInfo) -> None:
        """Warn of replicas that are silent twice in a row. A new leader has heard none at first."""
        before, self._silent_replicas = self._silent_replicas, safety.silent_replicas(info.cluster)
        for name in sorted(before & self._silent_replicas):
            log.warning("unsafe: %s is not replicating the stream; start or restart it", name)

    async def _snapshot_if_due(
        self, snapshots: SnapshotStore, info: StreamInfo, due_bytes: int
    ) -> None:
        """Store a snapshot and trim the stream, if it has grown by `due_bytes` since the last."""
        latest = max(await snapshots.positions(), default=0)
        average_bytes = max(_LEAST_MESSAGE_BYTES, info.state.bytes // max(1, info.state.messages))
        if (info.state.last_seq - latest) * average_bytes < due_bytes:
            return
        outgoing = self._store.with_name("outgoing.db")
        try:
            header = await asyncio.to_thread(copy_store, self._store, outgoing, lambda _: None)
            await snapshots.upload(outgoing, header.position, info.config.num_replicas)
        finally:
            outgoing.unlink(missing_ok=True)
        await snapshots.trim()
        log.info("stored a snapshot at message %d", header.position)


async def _config_risks(connection: NatsConnection, info: StreamInfo) -> list[str]:
    version, servers = await connection.call(_query_servers, _FIRST_ANSWER_S + CALL_S)
    settings = connection.settings
    return [
        *safety.server_risks(connection.url, version, servers),
        *safety.stream_risks(info.config),
        *safety.access_risks(settings.urls, bool(settings.login), bool(settings.tls)),
    ]


async def _query_servers(client: Client) -> tuple[str, list[ServerInfo]]:
    """Return the connected server's version, and the report of each server that gives one."""
    servers: list[ServerInfo] = []
    any_answer = asyncio.Event()

    async def answered(message: Msg) -> None:
        any_answer.set()
        with contextlib.suppress(ValueError, KeyError):  # "no responders" has no body
            servers.append(convert(json.loads(message.data)["data"], ServerInfo))

    subscription = await client.subscribe(client.new_inbox(), cb=answered)
    await client.publish(_ALL_SERVERS, reply=subscription.subject)
    with contextlib.suppress(TimeoutError):  # a user who may not ask hears nothing
        async with asyncio.timeout(_FIRST_ANSWER_S):
            await any_answer.wait()
    await asyncio.sleep(_OTHER_ANSWERS_S)
    version = client.connected_server_version
    return f"{version.major}.{version.minor}.{version.patch}", servers

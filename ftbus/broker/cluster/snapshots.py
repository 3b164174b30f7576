"""This module keeps snapshots of the store in a replicated NATS object store.

A snapshot is named after the position in the stream up to which it goes. Two are kept, and the
stream is trimmed only below the older. So a broker that is a little behind needs none, and one
damaged snapshot loses nothing.
"""

import asyncio
import base64
import contextlib
import logging
import os
from pathlib import Path

from nats.aio.client import Client
from nats.js.errors import DigestMismatchError

from ftbus.broker.cluster.connection import FatalError, NatsConnection, Unavailable, abandon
from ftbus.broker.cluster.jetstream import api, create_stream, stream_info

log = logging.getLogger(__name__)

_KEPT = 2
_STALL_S = 30.0


class SnapshotStore:
    """This uploads, lists, trims and downloads the snapshots of one bus.

    NATS keeps an object store in a stream of its own, with each object's chunks under the subject
    `C.<id>` and its metadata under `M.<name in base64>`. Some methods read that stream directly.

    A serving broker must give it a separate connection, since a transfer would delay the log.
    """

    def __init__(self, connection: NatsConnection) -> None:
        settings = self._settings = connection.settings
        self._connection = connection
        self._stream = f"OBJ_{settings.bucket}"
        self._prefix = f"$O.{settings.bucket}"

    async def positions(self) -> list[int]:
        """List the positions of the stored snapshots, oldest first."""
        request = {"subjects_filter": f"{self._prefix}.M.>"}
        info = await stream_info(self._connection, self._stream, request)
        subjects = info.state.subjects if info else ()
        names = (base64.urlsafe_b64decode(each.rpartition(".")[2]) for each in subjects)
        return sorted(int(name) for name in names if name.isdigit())

    async def upload(self, path: Path, position: int, replicas: int) -> None:
        async def put(client: Client) -> None:
            bucket = await client.jetstream().object_store(self._settings.bucket)
            with path.open("rb") as file:
                await bucket.put(str(position), file)

        if not await self.positions():
            subjects = [f"{self._prefix}.C.>", f"{self._prefix}.M.>"]
            config = {"subjects": subjects, "allow_rollup_hdrs": True}
            await create_stream(self._connection, self._stream, replicas, config)
        await self._connection.call(put, None)  # each chunk has a time-out of its own

    async def trim(self) -> None:
        """Drop the older snapshots, unfinished uploads, and the messages that no snapshot needs."""
        kept = (await self.positions())[-_KEPT:]

        async def purge(client: Client) -> None:
            bucket = await client.jetstream().object_store(self._settings.bucket)
            starts = []
            for position in kept:
                chunks = f"{self._prefix}.C.{(await bucket.get_info(str(position))).nuid}"
                first = await api(
                    client, f"STREAM.MSG.GET.{self._stream}", {"next_by_subj": chunks}
                )
                starts.append(first["message"]["seq"])
            await _purge_below(client, self._stream, min(starts))
            # The snapshot's own last message stays, to prove that the two belong together.
            await _purge_below(client, self._settings.stream, kept[0])

        if len(kept) == _KEPT:
            await self._connection.call(purge)

    async def download(self, path: Path, first_message: int) -> None:
        """Download the newest intact snapshot that reaches the stream's `first_message`."""
        for position in reversed(await self.positions()):
            if position >= first_message - 1 and await self._download(path, position):
                return
        raise FatalError(
            f"the stream {self._settings.stream} begins at message {first_message}, and no sound "
            "snapshot holds what came before. Copy the data folder of a stopped broker that is "
            "up to date, or `ftbus import` a backup into a new stream"
        )

    async def _download(self, path: Path, position: int) -> bool:
        """Download one snapshot. Return False if it lacks chunks or fails its digest."""

        async def get(client: Client) -> bool:
            bucket = await client.jetstream().object_store(self._settings.bucket)
            info = await bucket.get_info(str(position), show_deleted=True)
            chunks = f"{self._prefix}.C.{info.nuid}"
            held = await api(client, f"STREAM.INFO.{self._stream}", {"subjects_filter": chunks})
            if held["state"].get("subjects", {}).get(chunks) != info.chunks:
                return False
            path.unlink(missing_ok=True)
            path.touch(0o600)  # it holds the bus's secret key
            with path.open("wb") as file, contextlib.suppress(DigestMismatchError):
                await _await_download(path, asyncio.create_task(bucket.get(info.name, file)))
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
                return True
            return False

        if not (sound := await self._connection.call(get, None)):
            log.error("the snapshot at message %d is damaged", position)
        return sound


async def _purge_below(client: Client, stream: str, seq: int) -> None:
    if seq > 1:  # NATS takes 1 to mean everything
        await api(client, f"STREAM.PURGE.{stream}", {"seq": seq})


async def _await_download(path: Path, transfer: asyncio.Task[object]) -> None:
    """Wait for a download, for as long as its file keeps growing.

    nats-py has no time-out here, and would wait for ever for a server that has gone.
    """
    size = -1
    try:
        while not transfer.done():
            if size == (size := path.stat().st_size):
                raise Unavailable("the download of a snapshot has stalled")
            await asyncio.wait([transfer], timeout=_STALL_S)
        transfer.result()
    finally:
        abandon(transfer)

"""Sends parts of a rank's output over the bus, for `ftbus job logs` on any host."""

import base64
import os

from ftbus.events.catalog.scheduling import LOG_REQUESTED, LOG_SENT, LogPart, LogRequest
from ftbus.events.event import Event
from ftbus.events.filters import quote
from ftbus_agents.node.launcher import attempt_folder
from ftbus_agents.node.node import Node
from ftbus_agents.node.rankprocess import log_path

_PART_BYTES = 32 * 1024
_FRESH_S = 60.0


class RankLogs:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def run(self) -> None:
        if self._node.settings.run_as is None:
            return
        wanted = f"node={quote(self._node.name)},name={LOG_REQUESTED.name}"
        await self._node.follow(wanted, self._answer, within_s=_FRESH_S)

    def _answer(self, event: Event) -> None:
        request = LOG_REQUESTED.read(event)
        if request is None or event.node != self._node.name:
            return
        self._node.spool.publish(
            LOG_SENT.draft(
                self._read(event, request),
                job=event.job,
                attempt=event.attempt,
                ranks=[request.rank],
                owner=self._node.settings.run_as,
                cause=event.id,
            )
        )

    def _read(self, event: Event, request: LogRequest) -> LogPart:
        folder = attempt_folder(self._node.settings.data, event.job or "", event.attempt or "")
        try:
            with log_path(folder, request.rank).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                offset = max(0, size + request.offset) if request.offset < 0 else request.offset
                file.seek(min(offset, size))
                data = file.read(_PART_BYTES)
        except OSError as error:
            return LogPart(offset=0, size=0, error=error.strerror or "it cannot be read")
        return LogPart(offset=offset, size=size, base64=base64.b64encode(data).decode())
